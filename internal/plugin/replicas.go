package plugin

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/cli-runtime/pkg/printers"

	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const twoReplicas = "two replicas bear no loss: if either stops, so does the other"

// replicasReport is the part of a statusReport about the server itself.
type replicasReport struct {
	// BearableLosses is how many more replicas may be lost. It is -1 if the server cannot work as it is.
	BearableLosses int             `json:"bearableLosses"`
	Items          []replicaReport `json:"items"`
}

type replicaReport struct {
	Name string `json:"name"`
	v1alpha1.ServerReplicaStatus
}

// readReplicas returns nil if it cannot read them, as with an older server or a role for one namespace.
func (e *env) readReplicas(ctx context.Context) *replicasReport {
	list, err := e.client.ServerReplicas().List(ctx, metav1.ListOptions{})
	if err != nil || len(list.Items) == 0 {
		return nil
	}
	r := &replicasReport{}
	var working int
	for _, item := range list.Items {
		r.Items = append(r.Items, replicaReport{item.Name, item.Status})
		if etcd := item.Status.Etcd; etcd.Healthy && etcd.Role != v1alpha1.EtcdRoleLearner && (etcd.Role != v1alpha1.EtcdRoleExternal || item.Status.Ready) {
			working++
		}
	}
	// With an external etcd there are no voters, and one replica is enough.
	r.BearableLosses = max(working-(r.voters()/2+1), -1)
	return r
}

// voters counts the voting members of the embedded etcd.
func (r *replicasReport) voters() (count int) {
	for _, item := range r.Items {
		if item.Etcd.Role == v1alpha1.EtcdRoleLeader || item.Etcd.Role == v1alpha1.EtcdRoleFollower {
			count++
		}
	}
	return count
}

// lacksQuorum means that any other read would only hang.
func (r *replicasReport) lacksQuorum() bool {
	return r != nil && r.voters() > 1 && r.BearableLosses < 0
}

func (r *replicasReport) names() (names []string) {
	if r != nil {
		for _, item := range r.Items {
			names = append(names, item.Name)
		}
	}
	return names
}

func (r *replicasReport) print(text *bytes.Buffer) {
	printLine(text, "Replicas")
	printLine(text, "  Can lose:  %s", r.margin())
	for _, item := range r.Items {
		if item.Etcd.Message != "" {
			printLine(text, "  Problem:   %s: %s", item.Name, item.Etcd.Message)
		}
		if len(item.Differences) > 0 {
			printLine(text, "  Differs:   %s, in %s", item.Name, strings.Join(item.Differences, ", "))
		}
	}
	text.WriteByte('\n')
	table := printers.GetNewTabWriter(text)
	printRow(table, "REPLICA", "ADDRESS", "READY", "LEADS", "ETCD", "VERSION", "API LEVEL")
	for _, item := range r.Items {
		etcd, level := string(item.Etcd.Role)+", healthy", ""
		if !item.Etcd.Healthy {
			etcd = string(item.Etcd.Role) + ", unhealthy"
		}
		if item.APILevel > 0 {
			level = strconv.Itoa(int(item.APILevel))
		}
		printRow(table, item.Name, item.Address, yesOrNo(&item.Ready), yesOrNo(&item.Leader), etcd, item.Version, level)
	}
	_ = table.Flush()
}

func (r *replicasReport) margin() string {
	switch voters := r.voters(); {
	case r.lacksQuorum():
		return "none; etcd has no quorum"
	case voters == 0:
		return fmt.Sprintf("%d, if the external etcd stays up", max(r.BearableLosses, 0))
	case voters == 2:
		return "0 of 2; " + twoReplicas
	default:
		return fmt.Sprintf("%d of %d", max(r.BearableLosses, 0), voters)
	}
}

// warnOfTwoReplicas warns if there will be two after so many have joined or left.
func (e *env) warnOfTwoReplicas(ctx context.Context, change int) {
	if r := e.readReplicas(ctx); r != nil && r.voters()+change == 2 {
		printLine(e.errOut, "Warning: %s; run three", twoReplicas)
	}
}

// revokeReplica also takes a name that is no member and still has its Credential, as after a restore.
func (e *env) revokeReplica(ctx context.Context, name string) error {
	replicas := cmp.Or(e.readReplicas(ctx), &replicasReport{})
	i := slices.Index(replicas.names(), name)
	if replicas.lacksQuorum() {
		return errNoQuorum
	}
	if i < 0 && replicas.voters() > 0 {
		if _, err := e.client.Credentials(systemNamespace).Get(ctx, join.ReplicaPrefix+name, metav1.GetOptions{}); err != nil {
			return fmt.Errorf("there is no replica named %s; there are: %s", name, strings.Join(replicas.names(), ", "))
		}
	}
	who := holder{Role: v1alpha1.CredentialRoleReplica, Name: name}
	revocation, err := e.createRevocation(ctx, who)
	if err != nil {
		return err
	}
	printLine(e.out, "revocation/%s created", revocation.Name)
	printLine(e.errOut, "Warning: %s has held the keys of the CAs; if its disk may be in the wrong hands, replace them as docs/security.md describes", name)
	if i >= 0 && replicas.voters() == 3 && replicas.Items[i].Etcd.Role != v1alpha1.EtcdRoleLearner {
		printLine(e.errOut, "Warning: %s; run three", twoReplicas)
	}
	if i >= 0 && replicas.Items[i].Address == e.serverAddress {
		printLine(e.errOut, `kubectl is talking to %s, which is about to stop; confirm with "kubectl peering status --server https://%s"`,
			name, replicas.Items[(i+1)%len(replicas.Items)].Address)
		return nil
	}
	e.awaitRemoval(ctx, revocation.Name, who)
	return nil
}

var errNoQuorum = errors.New(`etcd has no quorum; start the other replicas, or if they are lost for good, stop this one and run "peer-apiserver recover" on its machine`)
