package join

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/failover"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
)

const (
	// answerTimeout starts after the handshake, for which a busy server has a queue.
	answerTimeout  = 25 * time.Second
	maxAnswerBytes = 1 << 20
)

// ErrWrongServer means that a server did not prove that it belongs to the token's installation.
var ErrWrongServer = errors.New("wrong server: its certificate is not from the CA that the token names, so the secret was not sent; " +
	"the token is for another installation, or something else answers at its URLs")

// pinnedTLS accepts only a server whose certificate for ServerName is from the CA with this key.
// It calls wrongServer for any other.
func pinnedTLS(caHash string, wrongServer func()) *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS12, ServerName: ServerName,
		// The CA is known only by its hash, so VerifyConnection does the verifying.
		InsecureSkipVerify: true,
		VerifyConnection: func(connection tls.ConnectionState) error {
			err := verifyPinned(connection.PeerCertificates, caHash)
			if errors.Is(err, ErrWrongServer) {
				wrongServer()
			}
			return err
		},
	}
}

func verifyPinned(chain []*x509.Certificate, caHash string) error {
	// Start after the leaf: x509 accepts a leaf that is itself a root, with no signature.
	i := slices.IndexFunc(chain[1:], func(ca *x509.Certificate) bool { return pki.KeyHash(ca.RawSubjectPublicKeyInfo) == caHash })
	if i < 0 {
		return ErrWrongServer
	}
	roots := x509.NewCertPool()
	roots.AddCert(chain[1+i])
	_, err := chain[0].Verify(x509.VerifyOptions{DNSName: ServerName, Roots: roots})
	if invalid, ok := errors.AsType[x509.CertificateInvalidError](err); ok && invalid.Reason == x509.Expired {
		return fmt.Errorf("%w; check this machine's clock", err)
	}
	if err != nil {
		return fmt.Errorf("%w (%w)", ErrWrongServer, err)
	}
	return nil
}

// call makes one attempt at one of the two calls. It uses no http.Client, so it follows no redirect.
func call(ctx context.Context, transport *failover.Transport, path string, body []byte) (_ *Grant, err error) {
	defer func() {
		// A busy server would only get busier with a handshake for each retry.
		if !apierrors.IsTooManyRequests(err) {
			transport.CloseIdleConnections()
		}
	}()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	timer := time.AfterFunc(failover.HandshakeTimeout, func() { cancel(errors.New("the server did not answer in time")) })
	defer timer.Stop()
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { timer.Reset(answerTimeout) }})

	// With a host that is none of the servers, the transport names the server in its errors.
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://"+ServerName+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := transport.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(io.LimitReader(response.Body, maxAnswerBytes))
	if err != nil {
		return nil, fmt.Errorf("reading the answer: %w", err)
	}
	if response.StatusCode/100 == 2 {
		var grant Grant
		if err := json.Unmarshal(answer, &grant); err != nil {
			return nil, fmt.Errorf("reading the answer: %w", err)
		}
		return &grant, nil
	}
	var status metav1.Status
	if json.Unmarshal(answer, &status) != nil || status.Message == "" {
		return nil, fmt.Errorf("the server answered %s", response.Status)
	}
	return nil, &apierrors.StatusError{ErrStatus: status}
}

// mustJoinAgain says whether the server will renew this key's certificate no more.
func mustJoinAgain(err error) bool {
	reason := apierrors.ReasonForError(err)
	return reason == ReasonRevoked || reason == ReasonNotRenewable
}

// refusesJoin says whether no retry of a join can succeed.
func refusesJoin(err error) bool {
	return mustJoinAgain(err) || slices.Contains([]metav1.StatusReason{
		ReasonUnknownToken, ReasonTokenExpired, ReasonTokenUsedUp, ReasonWrongRole, ReasonNameNotAllowed, ReasonNameTaken,
		metav1.StatusReasonBadRequest, metav1.StatusReasonInvalid,
	}, apierrors.ReasonForError(err))
}
