package join

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func TestTheStateIsPrivateAndHasNoSecret(t *testing.T) {
	f := newFixture(t)
	must(t, f.runOnce(f.open()))
	path := filepath.Join(f.config.Dir, stateFile)
	for path, want := range map[string]fs.FileMode{f.config.Dir: 0o700, path: 0o600} {
		if info, err := os.Stat(path); err != nil || info.Mode().Perm() != want {
			t.Errorf("%s: %v, %v", path, info, err)
		}
	}
	content, err := os.ReadFile(path)
	must(t, err)
	if bytes.Contains(content, []byte(f.token.Secret)) || f.logged(f.token.Secret) {
		t.Error("the secret was stored or logged")
	}
	// These names are released.
	var fields struct {
		Version   int    `json:"version"`
		Key       string `json:"key"`
		GrantTime string `json:"grantTime"`
		Grant     struct {
			Certificate string   `json:"certificate"`
			ServerCA    string   `json:"serverCA"`
			ServerURLs  []string `json:"serverURLs"`
		} `json:"grant"`
	}
	decoder := json.NewDecoder(bytes.NewReader(content))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&fields); err != nil || fields.Version != 1 {
		t.Errorf("version %d: %v", fields.Version, err)
	}
}

func TestAWrongServerGetsNoRequest(t *testing.T) {
	for name, start := range map[string]func(t *testing.T, ours, other *pki.CA) *faultyServer{
		"another CA":                     func(t *testing.T, _, other *pki.CA) *faultyServer { return startServer(t, other, other, ServerName) },
		"ours is shown but did not sign": func(t *testing.T, ours, other *pki.CA) *faultyServer { return startServer(t, other, ours, ServerName) },
		"ours signed another name":       func(t *testing.T, ours, _ *pki.CA) *faultyServer { return startServer(t, ours, ours, "other.test") },
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			wrong := start(t, f.server.ca, newCA(t))
			f.config.Servers = []string{wrong.URL}
			if err := f.runOnce(f.open()); !errors.Is(err, ErrWrongServer) {
				t.Errorf("got the error %v", err)
			}
			f.config.Servers = []string{wrong.URL, f.server.URL}
			must(t, f.runOnce(f.open()))
			if wrong.count(PathJoin) > 0 {
				t.Error("the wrong server got the secret")
			}
		})
	}
}

func TestJoiningRetriesWithOneStoredKey(t *testing.T) {
	f := newFixture(t)
	elsewhere := startServer(t, f.server.ca, f.server.ca, ServerName)
	faults := []func(http.ResponseWriter, *http.Request){
		func(w http.ResponseWriter, _ *http.Request) { refuse(w, http.StatusTooManyRequests, "TooManyRequests") },
		func(w http.ResponseWriter, r *http.Request) {
			http.Redirect(w, r, elsewhere.URL+PathJoin, http.StatusTemporaryRedirect)
		},
		func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write([]byte(`{"certificate": "none"}`)) },
		func(w http.ResponseWriter, _ *http.Request) { refuse(w, http.StatusForbidden, ReasonTokenUsedUp) },
	}
	f.server.setFault(func(w http.ResponseWriter, r *http.Request) bool {
		if stored, err := readState(f.config.Dir); err != nil || stored.JoiningKey == "" {
			t.Errorf("the key was not stored before the request: %v", err)
		}
		if len(faults) == 0 {
			return false
		}
		faults[0](w, r)
		faults = faults[1:]
		return true
	})
	f.wantError(f.runOnce(f.open()), `cannot join as "db-1"`, "refused as TokenUsedUp")
	if !HasState(f.config.Dir) || HasJoined(f.config.Dir) {
		t.Error("the state is not that of a join that has begun")
	}
	must(t, f.runOnce(f.open()))
	if keys := f.server.keys; len(keys) != 5 || len(slices.Compact(keys)) != 1 || elsewhere.count(PathJoin) > 0 || !HasJoined(f.config.Dir) {
		t.Errorf("the keys were %q, and the redirect got %d requests", keys, elsewhere.count(PathJoin))
	}
}

func TestOpenExplainsWhatItCannotUse(t *testing.T) {
	write := func(content string) func(*fixture) {
		return func(f *fixture) {
			must(f.T, os.WriteFile(filepath.Join(f.config.Dir, stateFile), []byte(content), 0o600))
		}
	}
	for want, change := range map[string]func(*fixture){
		"another process is using it": func(f *fixture) { f.open() },
		`has joined as "db-1"`:        func(f *fixture) { f.config.Name = "db-2" },
		"belongs to another program":  func(f *fixture) { f.config.Role = v1alpha1.CredentialRoleBalancer },
		"has not joined":              func(f *fixture) { f.config.Token, f.config.Dir = "", f.TempDir() },
		"a later release wrote it":    write(`{"version": 2}`),
		"to start afresh":             write(`{"version": 1, "gra`),
	} {
		t.Run(want, func(t *testing.T) {
			f := newFixture(t)
			must(t, f.runOnce(f.open()))
			change(f)
			_, err := Open(f.ctx, f.config)
			f.wantError(err, want)
		})
	}
}

func TestAJoinedMachineCarriesOnWhateverItsToken(t *testing.T) {
	for name, test := range map[string]struct {
		flags   func(*fixture) Flags
		wantLog string
	}{
		"none":                 {func(*fixture) Flags { return Flags{} }, ""},
		"the same":             {func(f *fixture) Flags { return f.config.Flags }, ""},
		"a deleted file":       {func(f *fixture) Flags { return Flags{File: filepath.Join(f.TempDir(), "token")} }, "no such file"},
		"another installation": {func(f *fixture) Flags { return Flags{Token: peerToken("00", f.server.URL).Encode()} }, "another installation"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			must(t, f.runOnce(f.open()))
			f.config.Flags, f.config.Name = test.flags(f), ""
			m := f.open()
			must(t, f.runOnce(m))
			if _, name := m.Name(); name != "db-1" || f.server.count(PathJoin) != 1 || !f.logged(test.wantLog) || f.logged("Ignoring") != (test.wantLog != "") {
				t.Errorf("it is %q after %d joins", name, f.server.count(PathJoin))
			}
		})
	}
}

func TestAnExpiredCertificateIsRenewedBeforeAnyWork(t *testing.T) {
	f := newFixture(t)
	must(t, f.runOnce(f.open()))
	m := f.open()
	m.now = func() time.Time { return time.Now().Add(20 * 24 * time.Hour) }
	must(t, m.Run(f.ctx, func(context.Context, pki.Machine) {
		if f.server.count(PathRenew) != 1 {
			t.Error("the work began first")
		}
	}))
}

func TestAJumpOfTheClockCausesOneRenewal(t *testing.T) {
	for name, jump := range map[string]time.Duration{"a suspend": 10 * time.Hour, "set back": -time.Hour} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			m := f.open()
			clock := takeOverClock(t, m)
			f.start(m)
			clock.jump(jump)
			if renewals := f.server.count(PathRenew); renewals != 1 {
				t.Errorf("there were %d renewals", renewals)
			}
		})
	}
}

func TestWhenToRenew(t *testing.T) {
	const day = 24 * time.Hour
	for name, test := range map[string]struct {
		lifetime, age time.Duration
		justStarted   bool
		from, to      time.Duration
	}{
		"after a grant":          {day, 0, false, 7 * time.Hour, 9 * time.Hour},
		"at start":               {day, time.Hour, true, time.Hour, time.Hour + startWindow},
		"at start, near the end": {day, day - time.Minute, true, day - time.Minute, day - 54*time.Second},
		"at start, in the past":  {day, -day, true, -day, -day + startWindow},
	} {
		var ages []time.Duration
		for range 1000 {
			ages = append(ages, renewalAge(test.lifetime, test.age, test.justStarted))
		}
		if first, last := slices.Min(ages), slices.Max(ages); first < test.from || last > test.to || last-first < (test.to-test.from)/2 {
			t.Errorf("%s: the ages are from %v to %v", name, first, last)
		}
	}
}

func TestRenewalGoesOnWhileTheStateCannotBeSaved(t *testing.T) {
	f := newFixture(t)
	f.server.lifetime = 2 * time.Second
	m := f.open()
	f.start(m)
	// Nobody can write in a directory that is gone, not even root.
	must(t, os.Rename(f.config.Dir, f.config.Dir+".away"))
	for range 2 {
		before := m.Certificate()
		await(t, "a renewal", func() bool { return m.Certificate() != before })
	}
	must(t, os.Rename(f.config.Dir+".away", f.config.Dir))
	await(t, "the state to be saved", func() bool { return f.logged("Cannot save") && f.logged("Saved the certificate") })
}

func TestARefusedRequestLeadsToJoiningAgainWithANewKey(t *testing.T) {
	f := newFixture(t)
	must(t, f.runOnce(f.open()))
	f.server.setFault(func(w http.ResponseWriter, r *http.Request) bool {
		return r.URL.Path == "/apis" && refuse(w, http.StatusUnauthorized, "Unauthorized") || r.URL.Path == PathRenew && refuse(w, http.StatusForbidden, ReasonRevoked)
	})
	f.config.Flags = Flags{File: fileWith(t, "")}
	m := f.open()
	f.wantError(m.Run(f.ctx, func(ctx context.Context, _ pki.Machine) {
		request, _ := http.NewRequestWithContext(ctx, http.MethodGet, f.server.URL+"/apis", nil)
		if response, err := m.Transport().RoundTrip(request); err == nil {
			_ = response.Body.Close()
		}
		<-ctx.Done()
	}), "this machine was revoked", "--join")

	must(t, os.WriteFile(f.config.File, []byte(f.token.Encode()), 0o600))
	must(t, f.runOnce(m))
	if keys := f.server.keys; len(keys) != 2 || keys[0] == keys[1] || pki.KeyHash(f.open().Certificate().Leaf.RawSubjectPublicKeyInfo) != keys[1] {
		t.Errorf("the keys were %q", keys)
	}
}

func TestAGrantWithNoURLsKeepsThoseThatWereAsked(t *testing.T) {
	f := newFixture(t)
	must(t, f.runOnce(f.open()))
	f.server.Close()
	starting := startServer(t, f.server.ca, f.server.ca, ServerName)
	starting.announcesNoURL = true
	f.config.Token = peerToken(f.token.CAHash, starting.URL).Encode()
	m := f.open()
	m.now = func() time.Time { return time.Now().Add(48 * time.Hour) }
	must(t, f.runOnce(m))
	stored, err := readState(f.config.Dir)
	must(t, err)
	if urls := stored.Grant.ServerURLs; len(urls) != 2 || !slices.Contains(urls, starting.URL) {
		t.Errorf("the machine has the URLs %q", urls)
	}
}

func TestJoiningWaitsUntilTheKeyCanBeStored(t *testing.T) {
	f := newFixture(t)
	m := f.open()
	must(t, os.Rename(f.config.Dir, f.config.Dir+".away"))
	done := make(chan error, 1)
	go func() { done <- f.runOnce(m) }()
	await(t, "a failed write", func() bool { return len(done) > 0 || f.logged("cannot store a key") })
	if f.server.count(PathJoin) > 0 {
		t.Error("the server saw a key that was not stored")
	}
	must(t, os.Rename(f.config.Dir+".away", f.config.Dir))
	must(t, <-done)
}

func TestAMistakeInANewTokenFileIsLogged(t *testing.T) {
	f := newFixture(t)
	f.config.Flags = Flags{File: fileWith(t, f.token.Encode())}
	m := f.open()
	must(t, os.WriteFile(f.config.File, []byte(f.token.Encode()[:40]), 0o600))
	must(t, f.runOnce(m))
	if !f.logged("mistyped or cut short") {
		t.Error("the mistake was not logged")
	}
}

func TestAMachineWhoseCAWasReplacedIsToldHowToStartAfresh(t *testing.T) {
	f := newFixture(t)
	f.server.lifetime = 2 * time.Second
	f.server.setFault(func(w http.ResponseWriter, r *http.Request) bool {
		return r.URL.Path == PathRenew && refuse(w, http.StatusUnauthorized, "Unauthorized")
	})
	f.start(f.open())
	await(t, "a failed renewal", func() bool { return f.logged("Cannot renew") })
	if !f.logged("to start afresh") {
		t.Error("the log does not say what to do")
	}
}

// An image in which a join was once tried has that attempt's key.
func TestAKeyIsUsedForOnlyOneName(t *testing.T) {
	f := newFixture(t)
	f.server.setFault(func(w http.ResponseWriter, _ *http.Request) bool {
		return refuse(w, http.StatusForbidden, ReasonTokenExpired)
	})
	f.wantError(f.runOnce(f.open()), "refused as TokenExpired")
	f.server.setFault(nil)
	f.config.Name = "db-2"
	must(t, f.runOnce(f.open()))
	if keys := f.server.keys; len(keys) != 2 || keys[0] == keys[1] {
		t.Errorf("the keys were %q", keys)
	}
}

// A restore that has lost a machine's PeerEndpoint may have lost its Credential too.
func TestHavingToRegisterAgainBringsTheRenewalForward(t *testing.T) {
	for name, c := range map[string]struct {
		answers  []int
		renewals int
	}{
		"the first registration": {[]int{http.StatusServiceUnavailable, http.StatusCreated}, 0},
		"an update":              {[]int{http.StatusCreated, http.StatusOK}, 0},
		"the record was lost":    {[]int{http.StatusCreated, http.StatusCreated}, 1},
		"an old record was lost": {[]int{http.StatusOK, http.StatusCreated}, 1},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			m := f.open()
			clock := takeOverClock(t, m)
			f.start(m)
			for _, answer := range c.answers {
				f.server.setFault(func(w http.ResponseWriter, r *http.Request) bool {
					return r.Method == http.MethodPatch && refuse(w, answer, "")
				})
				request, _ := http.NewRequestWithContext(f.ctx, http.MethodPatch, f.server.URL+"/apis", nil)
				response, err := m.Transport().RoundTrip(request)
				must(t, err)
				must(t, response.Body.Close())
			}
			clock.jump(startWindow)
			if renewals := f.server.count(PathRenew); renewals != c.renewals {
				t.Errorf("there were %d renewals, want %d", renewals, c.renewals)
			}
		})
	}
}
