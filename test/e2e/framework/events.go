//go:build e2e

package framework

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Events returns the reasons of an object's Events, in the order of their first occurrence.
func (c *Client) Events(t testing.TB, kind, namespace, name string) []string {
	t.Helper()
	list, err := c.Kube.CoreV1().Events(namespace).List(t.Context(), metav1.ListOptions{
		FieldSelector: "involvedObject.kind=" + kind + ",involvedObject.name=" + name,
	})
	Must(t, err)
	// An Event's name ends in its creation time in nanoseconds, so sorting by name sorts by time.
	slices.SortFunc(list.Items, func(a, b corev1.Event) int { return strings.Compare(a.Name, b.Name) })
	var reasons []string
	for _, event := range list.Items {
		if !slices.Contains(reasons, event.Reason) {
			reasons = append(reasons, event.Reason)
		}
	}
	return reasons
}

// AwaitEvent waits until an object has an Event with that reason.
func (c *Client) AwaitEvent(t testing.TB, kind, namespace, name, reason string) {
	t.Helper()
	Eventually(t, "event "+reason+" on "+name, func() error {
		if reasons := c.Events(t, kind, namespace, name); !slices.Contains(reasons, reason) {
			return fmt.Errorf("it has %v", reasons)
		}
		return nil
	})
}
