package kubeapiserver

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/version"

	"github.com/peer-apiserver/peer-apiserver/internal/discovery"
)

const maxAnswerBytes = 64 << 10

type checker struct {
	source     *source
	endpoint   netip.AddrPort
	connection *connection
	// reconnected is set by each new connection. The server may have restarted, so its version must
	// be read again.
	reconnected atomic.Bool
}

func (s *source) Checker(member discovery.Member) discovery.Checker {
	endpoint, _ := member.Endpoint(portName)
	return &checker{source: s, endpoint: endpoint}
}

func (c *checker) Check(ctx context.Context) (string, error) {
	if c.connection == nil {
		connection, err := connect(c.source.config, c.endpoint, func(dnsNames []string) {
			c.reconnected.Store(true)
			c.source.mu.Lock()
			defer c.source.mu.Unlock()
			c.source.certNames[c.endpoint] = dnsNames
		})
		if err != nil {
			return "", err
		}
		c.connection = connection
	}

	code, body, err := c.get(ctx, "/readyz")
	if err != nil {
		// Connecting anew reads the CA file again, in case it was rotated.
		c.Close()
		return "", err
	}
	var info version.Info
	if c.reconnected.Load() {
		if code, body, err := c.get(ctx, "/version"); err == nil && code == http.StatusOK && json.Unmarshal(body, &info) == nil {
			c.reconnected.Store(false)
		}
	}
	if code != http.StatusOK {
		return info.GitVersion, fmt.Errorf("/readyz answered %d%s", code, failedChecks(string(body)))
	}
	return info.GitVersion, nil
}

func (c *checker) get(ctx context.Context, path string) (code int, body []byte, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, c.connection.url+path, nil)
	if err != nil {
		return 0, nil, err
	}
	response, err := c.connection.client.Do(request)
	if err != nil {
		if wrapped, ok := errors.AsType[*url.Error](err); ok {
			err = wrapped.Err
		}
		return 0, nil, err
	}
	defer func() { _ = response.Body.Close() }()
	body, err = io.ReadAll(io.LimitReader(response.Body, maxAnswerBytes))
	return response.StatusCode, body, err
}

func (c *checker) Close() {
	if c.connection != nil {
		c.connection.close()
		c.connection = nil
	}
}

// failedChecks picks the names out of lines such as "[-]etcd failed: reason withheld".
func failedChecks(body string) string {
	var names []string
	for line := range strings.Lines(body) {
		if rest, ok := strings.CutPrefix(strings.TrimSpace(line), "[-]"); ok {
			name, _, _ := strings.Cut(rest, " ")
			names = append(names, name)
		}
	}
	if len(names) == 0 {
		return ""
	}
	return "; failing: " + strings.Join(names, ", ")
}
