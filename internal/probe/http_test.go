package probe

import (
	"bufio"
	"crypto/tls"
	"encoding/pem"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/util/cert"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// answering is a target that gives the same bytes to whatever it is sent.
func answering(t testing.TB, answer string) Target {
	return serve(t, func(conn net.Conn) {
		_, _ = io.WriteString(conn, answer)
		_ = conn.(*net.TCPConn).CloseWrite()
		_, _ = io.Copy(io.Discard, conn)
	})
}

func get(t testing.TB, action v1alpha1.HTTPGetAction, target Target) *Prober {
	t.Helper()
	return patient(t, v1alpha1.Probe{HTTPGet: &action}, target)
}

func TestHTTPJudgesOnlyTheStatus(t *testing.T) {
	for name, test := range map[string]struct{ answer, failure string }{
		"200":             {answer: "HTTP/1.1 200 OK\r\n\r\n"},
		"399":             {answer: "HTTP/1.0 399 x\r\n\r\n"},
		"unfinished body": {answer: "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\na"},
		"400":             {"HTTP/1.1 400 " + secret + "\r\n\r\n" + secret, "HTTP status 400"},
		"hints, then 503": {"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 503 x\r\n\r\n", "HTTP status 503"},
		"not HTTP":        {secret + " ready\r\n", "no HTTP answer"},
		"bad header":      {"HTTP/1.1 200 OK\r\n" + secret + "\r\n\r\n", "no HTTP answer"},
		"endless headers": {"HTTP/1.1 200 OK\r\n" + strings.Repeat("A: b\r\n", maxAnswerBytes/4) + "\r\n", "no HTTP answer"},
		"nothing":         {"", "the connection was closed"},
	} {
		t.Run(name, func(t *testing.T) {
			want := v1alpha1.ProbeSuccess
			if test.failure != "" {
				want = v1alpha1.ProbeFailure
			}
			expect(t, get(t, v1alpha1.HTTPGetAction{}, answering(t, test.answer)), want, test.failure)
		})
	}
}

func TestHTTPLetsTheServerFinishItsAnswer(t *testing.T) {
	for status, want := range map[string]v1alpha1.ProbeResult{"200": v1alpha1.ProbeSuccess, "503": v1alpha1.ProbeFailure} {
		ended := make(chan error, 1)
		target := serve(t, func(conn net.Conn) {
			_, err := io.WriteString(conn, "HTTP/1.1 "+status+" x\r\nContent-Length: 200000\r\n\r\n"+strings.Repeat("a", 200000))
			if err == nil {
				// A client that leaves bytes unread resets the connection.
				_, err = io.Copy(io.Discard, conn)
			}
			ended <- err
		})
		expect(t, get(t, v1alpha1.HTTPGetAction{}, target), want, "")
		if err := <-ended; err != nil {
			t.Errorf("with status %s, the server saw: %v", status, err)
		}
	}
}

func TestHTTPStopsReadingAnEndlessBody(t *testing.T) {
	written := make(chan int, 1)
	target := serve(t, func(conn net.Conn) {
		total, err := io.WriteString(conn, "HTTP/1.1 200 OK\r\n\r\n")
		for n, chunk := 0, make([]byte, 1<<16); err == nil; total += n {
			n, err = conn.Write(chunk)
		}
		written <- total
	})
	expect(t, get(t, v1alpha1.HTTPGetAction{}, target), v1alpha1.ProbeSuccess, "")
	// The kernel's buffers take some megabytes more than the check reads.
	if total := <-written; total > 32*maxBodyBytes {
		t.Errorf("the server sent %d bytes", total)
	}
}

func TestHTTPStatusCountsThoughTheBodyNeverComes(t *testing.T) {
	p := get(t, v1alpha1.HTTPGetAction{}, serve(t, func(conn net.Conn) {
		_, _ = io.WriteString(conn, "HTTP/1.1 503 x\r\nContent-Length: 1\r\n\r\n")
		_, _ = io.Copy(io.Discard, conn)
	}))
	p.timeout = 5 * time.Second
	expect(t, p, v1alpha1.ProbeFailure, "HTTP status 503")
}

func TestHTTPDialsOnlyTheTarget(t *testing.T) {
	other := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("another server was asked") }))
	defer other.Close()
	t.Setenv("HTTP_PROXY", other.URL)
	host := other.Listener.Addr().String()
	requests := make(chan *http.Request, 1)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requests <- r
		http.Redirect(w, r, other.URL, http.StatusFound)
	}))
	defer server.Close()

	expect(t, get(t, v1alpha1.HTTPGetAction{
		Path:        "//" + host + "/ready?verbose=1",
		HTTPHeaders: []v1alpha1.HTTPHeader{{Name: "host", Value: host}, {Name: "Accept", Value: "text/plain"}},
	}, targetOf(server.Listener)), v1alpha1.ProbeSuccess, "")

	r := <-requests
	if r.Host != host || r.RequestURI != "//"+host+"/ready?verbose=1" || r.Header.Get("Accept") != "text/plain" || r.UserAgent() != userAgent {
		t.Errorf("the request was %+v", r)
	}
}

func startTLS(t *testing.T, clientAuth tls.ClientAuthType) (*httptest.Server, []byte) {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	server.TLS = &tls.Config{ClientAuth: clientAuth}
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	t.Cleanup(server.Close)
	return server, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
}

func TestHTTPSVerifiesOnlyWithABundle(t *testing.T) {
	server, bundle := startTLS(t, tls.NoClientCert)
	stranger, _, err := cert.GenerateSelfSignedCertKey("stranger", nil, nil)
	if err != nil {
		t.Fatal(err)
	}
	for name, test := range map[string]struct {
		bundle              []byte
		serverName, failure string
	}{
		"no bundle":    {serverName: "wrong.test"},
		"by address":   {bundle: bundle},
		"by name":      {bundle: bundle, serverName: "example.com"},
		"BOM and CRLF": {bundle: []byte("\ufeff" + strings.ReplaceAll(string(bundle), "\n", "\r\n"))},
		"wrong name":   {bundle, "wrong.test", `not valid for "wrong.test"`},
		"wrong CA":     {stranger, "", "not signed by a CA in caBundle"},
	} {
		t.Run(name, func(t *testing.T) {
			want := v1alpha1.ProbeSuccess
			if test.failure != "" {
				want = v1alpha1.ProbeFailure
			}
			action := v1alpha1.HTTPGetAction{Scheme: v1alpha1.URISchemeHTTPS, CABundle: test.bundle, ServerName: test.serverName}
			expect(t, get(t, action, targetOf(server.Listener)), want, test.failure)
		})
	}
}

func TestHTTPSHintsAtRSAKeyExchangeOnlyIfNoCipherWasAgreed(t *testing.T) {
	action := v1alpha1.HTTPGetAction{Scheme: v1alpha1.URISchemeHTTPS}
	start := func(config *tls.Config) Target {
		server := httptest.NewUnstartedServer(http.NotFoundHandler())
		server.TLS, config.MaxVersion = config, tls.VersionTLS12
		server.Config.ErrorLog = log.New(io.Discard, "", 0)
		server.StartTLS()
		t.Cleanup(server.Close)
		return targetOf(server.Listener)
	}
	for name, test := range map[string]struct {
		target Target
		hint   bool
	}{
		"only RSA key exchange":    {start(&tls.Config{CipherSuites: []uint16{tls.TLS_RSA_WITH_AES_128_GCM_SHA256}}), true},
		"hangs up":                 {answering(t, ""), true},
		"wants client certificate": {start(&tls.Config{ClientAuth: tls.RequireAnyClientCert}), false},
		"plain HTTP":               {answering(t, "HTTP/1.1 400 x\r\n\r\n"), false},
	} {
		got := get(t, action, test.target).Check(t.Context())
		if got.Result != v1alpha1.ProbeFailure || strings.Contains(got.Message, "RSA key exchange") != test.hint {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestBundleWithoutCertificatesIsRefused(t *testing.T) {
	spec := &v1alpha1.Probe{HTTPGet: &v1alpha1.HTTPGetAction{Scheme: v1alpha1.URISchemeHTTPS, CABundle: []byte("text")}}
	if _, err := New(spec, Target{Address: netip.IPv6Loopback(), DefaultPort: 1}); err == nil || !strings.Contains(err.Error(), "caBundle") {
		t.Errorf("got error %v", err)
	}
}

func TestHTTPSPresentsOnlyTheCallersCertificate(t *testing.T) {
	server, _ := startTLS(t, tls.RequireAnyClientCert)
	action, target := v1alpha1.HTTPGetAction{Scheme: v1alpha1.URISchemeHTTPS}, targetOf(server.Listener)
	expect(t, get(t, action, target), v1alpha1.ProbeFailure, "")

	target.ClientCertificate = func() *tls.Certificate { return &server.TLS.Certificates[0] }
	expect(t, get(t, action, target), v1alpha1.ProbeSuccess, "")
}

func FuzzUsersTextMakesOneRequest(f *testing.F) {
	f.Add("/healthz?a=b", "Accept", "*/*")
	f.Add("/?a HTTP/1.1\r\n\r\nGET /", "Host", "a\r\n\r\nGET / HTTP/1.1")
	f.Add("/", "A", "a\r\n\r\nGET / HTTP/1.1\r\n\r\n")
	f.Fuzz(func(t *testing.T, path, name, value string) {
		action := &v1alpha1.HTTPGetAction{Path: path, HTTPHeaders: []v1alpha1.HTTPHeader{{Name: name, Value: value}}}
		check, err := newHTTPCheck(action, netip.AddrPortFrom(netip.IPv6Loopback(), 80), Target{})
		if err != nil {
			return
		}
		lines := bufio.NewScanner(strings.NewReader(string(check.request)))
		lines.Buffer(nil, len(check.request)+1)
		count := 0
		for lines.Scan() {
			count++
		}
		// The request line, Host, User-Agent, Accept, Connection, the user's header, the end.
		if count > 7 || strings.Index(string(check.request), "\r\n\r\n") != len(check.request)-4 {
			t.Errorf("the request is %q", check.request)
		}
	})
}
