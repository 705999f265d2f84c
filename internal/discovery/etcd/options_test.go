package etcd

import (
	"fmt"
	"strings"
	"testing"

	"github.com/spf13/pflag"
)

func TestMistakesNameTheirFlags(t *testing.T) {
	for args, want := range map[string]string{
		"": "<nil>",
		"--discover-etcd-servers=https://a:2379,[::1]:2379":           "<nil>",
		"--discover-etcd-servers=https://a":                           "needs a port",
		"--discover-etcd-servers=unix:///run/etcd":                    "is not a URL such as",
		"--discover-etcd-servers=https://root:secret@a:2379":          "root:xxxxx@a:2379\" has a user name",
		"--discover-etcd-servers=http://a:1 --discover-etcd-cafile=f": "need an https:// URL",
		"--discover-etcd-servers=a:1 --discover-etcd-cafile=absent":   "--discover-etcd-cafile: open absent",
		"--discover-etcd-servers=a:1 --discover-etcd-keyfile=f":       "must be set together",
	} {
		o, flags := NewOptions(), pflag.NewFlagSet("", pflag.ContinueOnError)
		o.AddFlags(flags)
		if err := flags.Parse(strings.Fields(args)); err != nil {
			t.Fatal(err)
		}
		_, err := o.Complete()
		if got := fmt.Sprint(err); !strings.Contains(got, want) {
			t.Errorf("%s: got %q, want %q", args, got, want)
		}
	}
}

func FuzzParseSeed(f *testing.F) {
	for _, seed := range []string{"https://a:2379/", " [::1]:1", "http://[fe80::1%25lo]:1", "a:0", "://"} {
		f.Add(seed, true)
	}
	f.Fuzz(func(t *testing.T, text string, secure bool) {
		seed, err := parseSeed(text, secure)
		if err != nil {
			return
		}
		if seed.host == "" || seed.port == 0 || secure && !seed.secure && !strings.Contains(strings.ToLower(text), "http://") {
			t.Errorf("got %+v", seed)
		}
	})
}
