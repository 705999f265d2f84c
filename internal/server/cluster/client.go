package cluster

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"sync"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/httpproxy"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/server/embedded"
)

// Each call is a POST of a request, and answers with a report. Later releases may only add fields.
const (
	pathReport = "/peer-apiserver/v1/report"
	// pathMove gives the caller's member a new URL.
	pathMove = "/peer-apiserver/v1/move"
	// pathDefragment returns once the member has begun.
	pathDefragment = "/peer-apiserver/v1/defragment"

	callTimeout     = 2 * time.Second
	maxMessageBytes = 64 << 10
)

// identity is a member as etcd numbers it.
type identity struct {
	ClusterID uint64 `json:"clusterID,string"`
	MemberID  uint64 `json:"memberID,string"`
}

// request says who is calling.
type request struct {
	identity
	PeerURL string `json:"peerURL,omitempty"`
}

// report is what a member says of itself, and of the caller.
type report struct {
	identity
	// CallerIsOut means that the caller's member was removed, or that its cluster was replaced.
	CallerIsOut bool `json:"callerIsOut,omitempty"`
	// Problem is empty if the member can serve a read that needs a quorum.
	Problem            string `json:"problem,omitempty"`
	NeedsDefragmenting bool   `json:"needsDefragmenting,omitempty"`
	Defragmenting      bool   `json:"defragmenting,omitempty"`
}

// client calls other members. It issues its own certificates, so it also works while the server does not run.
type client struct{ http.Client }

func newClient(dataDir string) (*client, error) {
	ca, err := pki.Load(datadir.PKI(dataDir), pki.Etcd)
	if err != nil {
		return nil, fmt.Errorf("the CA of etcd's members: %w", err)
	}
	issue := func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		pair, err := ca.Issue(pki.Subject{Name: embedded.MemberServerName, Client: true}, time.Hour)
		if err != nil {
			return nil, err
		}
		certificate, err := tls.X509KeyPair(pair.Cert, pair.Key)
		return &certificate, err
	}
	return &client{http.Client{Timeout: callTimeout, Transport: &http.Transport{
		// etcd follows HTTPS_PROXY, and a report must take the same way to say anything about it.
		Proxy:           http.ProxyFromEnvironment,
		TLSClientConfig: &tls.Config{MinVersion: tls.VersionTLS13, ServerName: embedded.MemberServerName, RootCAs: ca.Pool(), GetClientCertificate: issue},
		// The listener closes a connection that is idle for 5 s.
		IdleConnTimeout: 3 * time.Second, TLSHandshakeTimeout: callTimeout,
	}}}, nil
}

func (c *client) call(ctx context.Context, peerURL, path string, from request) (answer report, err error) {
	body, _ := json.Marshal(from) // These types cannot fail.
	post, err := http.NewRequestWithContext(ctx, http.MethodPost, peerURL+path, bytes.NewReader(body))
	if err != nil {
		return answer, err
	}
	response, err := c.Do(post)
	if err != nil {
		return answer, explainSilence(peerURL, err)
	}
	defer response.Body.Close()
	if body, err = io.ReadAll(io.LimitReader(response.Body, maxMessageBytes)); err != nil {
		return answer, err
	}
	if response.StatusCode != http.StatusOK {
		return answer, errors.New(string(bytes.TrimSpace(body)))
	}
	err = json.Unmarshal(body, &answer)
	return answer, err
}

// explainSilence leaves the path of the call out of its error.
func explainSilence(peerURL string, err error) error {
	if failed, ok := errors.AsType[*url.Error](err); ok {
		failed.Op, failed.URL = "calling", peerURL
		if failed.Timeout() {
			failed.Err = fmt.Errorf("no answer in %v", callTimeout)
		}
	}
	return httpproxy.Explain(err)
}

// answerOf is one member's report, or why there is none.
type answerOf struct {
	datadir.Member
	report
	err error
}

// askAll asks the members side by side, and returns their answers in the same order.
func (c *client) askAll(ctx context.Context, members []datadir.Member, from identity) []answerOf {
	answers := make([]answerOf, len(members))
	var calls sync.WaitGroup
	for i, member := range members {
		calls.Go(func() {
			answers[i].Member = member
			answers[i].report, answers[i].err = c.call(ctx, member.PeerURL, pathReport, request{identity: from})
		})
	}
	calls.Wait()
	return answers
}

// answer is the other end of call.
func answer(handle func(context.Context, request) (report, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		var from request
		var result report
		err := json.NewDecoder(io.LimitReader(req.Body, maxMessageBytes)).Decode(&from)
		if err == nil {
			result, err = handle(req.Context(), from)
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		_ = json.NewEncoder(w).Encode(result) // The caller may have gone.
	}
}
