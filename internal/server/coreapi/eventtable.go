package coreapi

import (
	"context"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metatable "k8s.io/apimachinery/pkg/api/meta/table"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// eventColumns are those that kubectl shows for a cluster's Events, less the ones that would never vary.
var eventColumns = []metav1.TableColumnDefinition{
	{Name: "Last Seen", Type: "string", Description: "How long ago it happened."},
	{Name: "Type", Type: "string", Description: "Normal or Warning."},
	{Name: "Reason", Type: "string", Description: "What happened, in one word."},
	{Name: "Object", Type: "string", Description: "The peer or binding that it happened to."},
	{Name: "Source", Type: "string", Priority: 1, Description: "The program that reported it."},
	{Name: "Message", Type: "string", Description: "What happened."},
	{Name: "Name", Type: "string", Priority: 1, Format: "name", Description: "The name of the Event."},
}

// eventTable is a rest.TableConvertor.
type eventTable struct{}

func (eventTable) ConvertToTable(_ context.Context, object, options runtime.Object) (_ *metav1.Table, err error) {
	table := &metav1.Table{}
	if asked, _ := options.(*metav1.TableOptions); asked == nil || !asked.NoHeaders {
		table.ColumnDefinitions = eventColumns
	}
	switch typed := object.(type) {
	case *corev1.EventList:
		table.ListMeta = typed.ListMeta
	case *corev1.Event:
		table.ResourceVersion = typed.ResourceVersion
	default:
		return nil, fmt.Errorf("cannot put a %T in a table of Events", object)
	}
	table.Rows, err = metatable.MetaToTableRow(object, func(row runtime.Object, _ metav1.Object, name, _ string) ([]any, error) {
		event := row.(*corev1.Event)
		about := strings.ToLower(event.InvolvedObject.Kind) + "/" + event.InvolvedObject.Name
		return []any{metatable.ConvertToHumanReadableDateType(event.LastTimestamp), event.Type, event.Reason, about, event.Source.Component, event.Message, name}, nil
	})
	return table, err
}
