package pki

import (
	"context"
	"os"
	"path/filepath"
	"time"

	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/atomicfile"
)

// Credential is a certificate that the server issues to itself and keeps fresh.
// Certificate and key share one file, so that whoever reloads it on change never
// reads half of a renewal.
type Credential struct {
	Path      string
	Authority *Authority
	Subject   Subject
	Lifetime  time.Duration
}

// Write issues the certificate anew.
func (c Credential) Write() error {
	pair, err := c.Authority.Issue(c.Subject, c.Lifetime)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(c.Path), 0o700); err != nil {
		return err
	}
	return atomicfile.Write(c.Path, append(pair.Cert, pair.Key...), 0o600)
}

// KeepFresh renews at every third of the lifetime until ctx ends, which leaves
// time to retry.
func (c Credential) KeepFresh(ctx context.Context) {
	period := c.Lifetime / 3
	for delay := period; ; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(delay):
		}
		delay = period
		if err := c.Write(); err != nil {
			klog.FromContext(ctx).Error(err, "Cannot renew a certificate", "path", c.Path)
			delay = min(period, time.Minute)
		}
	}
}
