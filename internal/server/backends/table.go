package backends

import (
	"cmp"
	"context"
	"fmt"
	"strconv"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const none = "<none>"

// ConvertToTable implements rest.TableConvertor, with a row for each backend.
func (Storage) ConvertToTable(_ context.Context, object, options runtime.Object) (*metav1.Table, error) {
	view, ok := object.(*v1alpha1.LBBindingBackends)
	if !ok {
		return nil, fmt.Errorf("expected an LBBindingBackends, got %T", object)
	}
	table := &metav1.Table{}
	if options, _ := options.(*metav1.TableOptions); options == nil || !options.NoHeaders {
		table.ColumnDefinitions = []metav1.TableColumnDefinition{
			{Name: "Backend", Type: "string", Description: "The name of the peer or Node."},
			{Name: "Ready", Type: "boolean", Description: "Whether it gets new connections."},
			{Name: "Reason", Type: "string", Description: "Why it does not."},
			{Name: "Check", Type: "string", Description: "The verdict of the balancer's health check."},
			{Name: "Connections", Type: "string", Description: "How many are open."},
		}
	}
	for i, backend := range view.Backends {
		connections := none
		if backend.Connections != nil {
			connections = strconv.Itoa(int(*backend.Connections))
		}
		table.Rows = append(table.Rows, metav1.TableRow{
			Cells:  []any{backend.Name, backend.Ready, cmp.Or(backend.Reason, none), cmp.Or(string(backend.Check), none), connections},
			Object: runtime.RawExtension{Object: &v1alpha1.LBBindingBackends{ObjectMeta: view.ObjectMeta, Backends: view.Backends[i : i+1]}},
		})
	}
	return table, nil
}
