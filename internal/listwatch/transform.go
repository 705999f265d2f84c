package listwatch

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// DropManagedFields is an informer transform that saves memory. The object can still be written
// back, because a server keeps the stored managedFields when an update has none.
func DropManagedFields(item any) (any, error) {
	if object, ok := item.(metav1.Object); ok {
		object.SetManagedFields(nil)
	}
	return item, nil
}
