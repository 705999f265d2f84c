package pki

import (
	"context"
	"os"
	"path/filepath"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/atomicfile"
)

// clockCheckPeriod is how soon a credential is issued again after the system clock jumps.
const clockCheckPeriod = 10 * time.Second

// Credential is a certificate that the server issues to itself and keeps fresh.
// Certificate and key share one file, so that whoever reloads it on change never
// reads half of a renewal.
type Credential struct {
	Path     string
	CA       *CA
	Subject  Subject
	Lifetime time.Duration
	// Encode returns the content of the file. Nil means the certificate and then the key.
	Encode func(KeyPair) ([]byte, error)

	mu       sync.Mutex
	issuedAt time.Time
}

// Write issues the certificate anew.
func (c *Credential) Write() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	// Round drops the monotonic reading: a certificate's dates go by the wall clock.
	now := time.Now().Round(0)
	pair, err := c.CA.Issue(c.Subject, c.Lifetime)
	if err != nil {
		return err
	}
	content := append(pair.Cert, pair.Key...)
	if c.Encode != nil {
		if content, err = c.Encode(pair); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(filepath.Dir(c.Path), 0o700); err != nil {
		return err
	}
	if err := atomicfile.Write(c.Path, content, 0o600); err != nil {
		return err
	}
	c.issuedAt = now
	return nil
}

// KeepFresh renews until ctx ends: at every third of the lifetime, which leaves
// time to retry, and when the clock is set back to before the last issue.
func (c *Credential) KeepFresh(ctx context.Context) {
	period := c.Lifetime / 3
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		now := time.Now()
		c.mu.Lock()
		age := now.Sub(c.issuedAt)
		c.mu.Unlock()
		if age >= 0 && age < period {
			return
		}
		if err := c.CA.CheckDates(now); err != nil {
			klog.FromContext(ctx).Error(err, "Cannot renew a certificate; if the clock is right, restart the server, which renews its own CAs", "path", c.Path)
		} else if err := c.Write(); err != nil {
			klog.FromContext(ctx).Error(err, "Cannot renew a certificate", "path", c.Path)
		}
	}, min(period/10, clockCheckPeriod))
}
