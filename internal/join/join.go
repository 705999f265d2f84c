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
	// A full disk is no refusal, so wait for it as for a server.
	err := retry(ctx, "Cannot join yet; retrying", joinDelay, nil, func() (final bool, err error) {
		if err := m.storeJoiningKey(); err != nil {
			return false, fmt.Errorf("cannot store a key in %s: %w", m.config.Dir, err)
		}
		return true, nil
	})
	if err != nil {
		return err
	}
	request, err := newRequest(m.token, m.config.Name, m.state.JoiningKey)
	if err != nil {
		return fmt.Errorf("the stored key is damaged (%w); %s", err, m.howToStartAfresh())
	}
	err = ask(ctx, m.token, m.servers(m.token.ServerURLs), request, func(grant *Grant) error {
		return m.accept(ctx, m.state.JoiningKey, grant, m.token.ServerURLs)
	})
	if err != nil {
		return err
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

func newRequest(token *Token, name, keyPEM string) (Request, error) {
	request := Request{Role: token.Role, Namespace: token.Namespace, Invitation: token.Invitation, Secret: token.Secret, Name: name}
	key, err := keyutil.ParsePrivateKeyPEM([]byte(keyPEM))
	if err == nil {
		request.CSR, err = x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, key)
	}
	return request, err
}

// ask sends a request to join, until accept has taken a grant or the refusal is final.
func ask(ctx context.Context, token *Token, servers []string, request Request, accept func(*Grant) error) error {
	body, err := json.Marshal(request)
	if err != nil {
		return err
	}
	var wrongServers atomic.Int64
	transport, err := failover.New(failover.ConfigForTLS(pinnedTLS(token.CAHash, func() { wrongServers.Add(1) })), servers)
	if err != nil {
		return err
	}

	allWrong := 0
	err = retry(ctx, "Cannot join yet; retrying", joinDelay, nil, func() (final bool, err error) {
		wrongServers.Store(0)
		grant, err := call(ctx, transport, PathJoin, body)
		if err == nil {
			return false, accept(grant)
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
		return fmt.Errorf("cannot join as %q: %w", request.Name, err)
	}
	return nil
}

func joinDelay() time.Duration { return maxJoinDelay }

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
