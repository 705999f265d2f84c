package plan

import "testing"

func TestABalancersIdentityNeverChanges(t *testing.T) {
	if got, want := RefOf("cluster", "default", "db").ID, "40e6a38f-a7f2-5edb-9a31-ce80e9a7ba15"; got != want {
		t.Errorf("got %s, want %s: every existing balancer would be orphaned", got, want)
	}
}
