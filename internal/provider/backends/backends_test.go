package backends

import (
	"reflect"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func TestEveryFieldCounts(t *testing.T) {
	for field := range reflect.TypeFor[provider.Backend]().Fields() {
		var plain, changed provider.Backend
		switch value := reflect.ValueOf(&changed).Elem().FieldByIndex(field.Index); value.Kind() {
		case reflect.String:
			value.SetString("x")
		case reflect.Bool:
			value.SetBool(true)
		case reflect.Slice:
			value.Set(reflect.MakeSlice(field.Type, 1, 1))
		default:
			value.SetInt(1)
		}
		if same := changed; Equal(&plain, &changed) || !Equal(&same, &changed) {
			t.Errorf("%s is not compared", field.Name)
		}
	}
}
