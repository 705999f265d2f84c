package join

import (
	"context"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"path/filepath"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/util/keyutil"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/atomicfile"
	"github.com/peer-apiserver/peer-apiserver/internal/failover"
)

// maxWrongServerAttempts is how many attempts in a row may find a wrong server at every URL. One is
// too few, since a balancer behind a URL may have only one wrong backend.
const maxWrongServerAttempts = 3

// join gets a certificate for a new key with the token.
func (m *Machine) join(ctx context.Context) error {
	joinDelay := func() time.Duration { return maxJoinDelay }
	// A full disk is no refusal, so wait for it as for a server.
	err := m.retry(ctx, "Cannot join yet; retrying", joinDelay, func() (final bool, err error) {
		if err := m.storeJoiningKey(); err != nil {
			return false, fmt.Errorf("cannot store a key in %s: %w", m.config.Dir, err)
		}
		return true, nil
	})
	if err != nil {
		return err
	}
	request, err := m.joinRequest()
	if err != nil {
		return err
	}
	servers := m.servers(m.token.ServerURLs)
	var wrongServers atomic.Int64
	transport, err := failover.New(failover.ConfigForTLS(pinnedTLS(m.token.CAHash, func() { wrongServers.Add(1) })), servers)
	if err != nil {
		return err
	}

	allWrong := 0
	err = m.retry(ctx, "Cannot join yet; retrying", joinDelay, func() (final bool, err error) {
		wrongServers.Store(0)
		grant, err := call(ctx, transport, PathJoin, request)
		if err == nil {
			return false, m.accept(ctx, m.state.JoiningKey, grant, m.token.ServerURLs)
		}
		if allWrong++; wrongServers.Load() < int64(len(servers)) {
			allWrong = 0
		}
		return refusesJoin(err) || allWrong == maxWrongServerAttempts, err
	})
	if apierrors.ReasonForError(err) == ReasonNameNotAllowed || apierrors.ReasonForError(err) == ReasonNameTaken {
		err = fmt.Errorf("%w; --name chooses another name", err)
	}
	if err != nil {
		return fmt.Errorf("cannot join as %q: %w", m.config.Name, err)
	}
	m.signals.registered.Store(false)
	identity, _ := m.Identity()
	klog.FromContext(ctx).Info("Joined", "namespace", identity.Namespace, "name", identity.Name, "stateDir", m.config.Dir)
	return nil
}

// storeJoiningKey makes the key durable before any server sees it. After a crash the machine asks
// with the same key, which keeps its name and costs no further use of the invitation.
func (m *Machine) storeJoiningKey() error {
	if m.state.JoiningKey != "" && m.state.JoiningName == m.config.Name {
		return nil
	}
	key, err := keyutil.MakeEllipticPrivateKeyPEM()
	if err != nil {
		return err
	}
	next := m.state
	next.JoiningKey, next.JoiningName = string(key), m.config.Name
	if err := next.write(m.config.Dir); err != nil {
		return err
	}
	// The directory may be new too. Its parent need not be readable.
	_ = atomicfile.SyncDir(filepath.Join(m.config.Dir, ".."))
	m.state = next
	return nil
}

func (m *Machine) joinRequest() ([]byte, error) {
	key, err := keyutil.ParsePrivateKeyPEM([]byte(m.state.JoiningKey))
	if err != nil {
		return nil, fmt.Errorf("the stored key is damaged (%w); %s", err, m.howToStartAfresh())
	}
	csr, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, key)
	if err != nil {
		return nil, err
	}
	return json.Marshal(Request{
		Role: m.token.Role, Namespace: m.token.Namespace, Invitation: m.token.Invitation, Secret: m.token.Secret,
		Name: m.config.Name, CSR: csr,
	})
}

// accept checks a grant for key, and starts to use it. If the grant has no URLs, the machine keeps knownURLs.
func (m *Machine) accept(ctx context.Context, key string, grant *Grant, knownURLs []string) error {
	if len(grant.ServerURLs) == 0 {
		grant.ServerURLs = knownURLs
	}
	if err := m.use(state{Version: stateVersion, Key: key, Grant: grant, GrantTime: m.now()}); err != nil {
		return fmt.Errorf("the server's answer cannot be used: %w", err)
	}
	select {
	case <-m.signals.unauthorized: // it was about the old certificate
	default:
	}
	m.granted, m.refused = true, false
	m.save(ctx)
	return nil
}
