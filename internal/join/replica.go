package join

import (
	"context"
	"errors"
	"fmt"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
)

// ReplicaPrefix starts the names of the replicas' PeerEndpoints and Credentials. So a machine can be a
// replica and a balancer host under one name, although both have their Credentials in peer-system.
const ReplicaPrefix = "peer-apiserver-"

// ReplicaRequest is what a replica says of itself.
type ReplicaRequest struct {
	// PeerURL is where the other members will reach its etcd.
	PeerURL string `json:"peerURL"`
	// Storage must be that of the other replicas.
	Storage StorageSettings `json:"storage"`
}

// StorageSettings are the flags in which replicas must agree to read each other's objects.
type StorageSettings struct {
	EtcdPrefix string `json:"etcdPrefix"`
	// EncryptionHash is the SHA-256 of --encryption-provider-config, if that is given.
	EncryptionHash string `json:"encryptionHash,omitempty"`
}

// ReplicaGrant is all that a replica needs to start.
type ReplicaGrant struct {
	CAs         map[pki.Role]pki.KeyPair `json:"cas"`
	ClusterName string                   `json:"clusterName"`
	// PeerURLs has every member of etcd by name, the new learner too.
	PeerURLs map[string]string `json:"peerURLs"`
}

// AsReplica joins with a token, and retries until it is admitted or refused for good. key is a private
// key in PEM. The caller must have stored it, so that an attempt after a crash costs no further use.
func AsReplica(ctx context.Context, token *Token, name, key string, replica ReplicaRequest) (granted *ReplicaGrant, err error) {
	request, err := newRequest(token, name, key)
	if err != nil {
		return nil, fmt.Errorf("the stored key is damaged: %w", err)
	}
	request.Replica = replica
	err = ask(ctx, token, token.ServerURLs, request, func(grant *Grant) error {
		if granted = grant.Replica; granted == nil {
			return errors.New("the server's answer is not for a replica")
		}
		return nil
	})
	return granted, err
}
