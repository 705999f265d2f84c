package remote

import (
	"errors"
	"net/http"
	"slices"
	"strings"
	"testing"
	"unicode"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func TestConfigMistakesNameTheirField(t *testing.T) {
	errs := Config{KeyFile: "key", URLs: []string{
		"https://lb1:7443", "https://[2001:db8::1]/prefix", "https://LB1:7443/", "http://lb2", "lb2:7443", "https://u@lb2", "https://lb2?x", "https://lb2:70000",
	}}.Validate(field.NewPath("remote"))
	var got []string
	for _, err := range append(errs, Config{}.Validate(nil)...) {
		got = append(got, err.Field)
	}
	want := []string{"remote.urls[2]", "remote.urls[3]", "remote.urls[4]", "remote.urls[5]", "remote.urls[6]", "remote.urls[7]", "remote.certFile", "urls"}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	if _, err := New(Config{URLs: []string{"https://lb1"}, CAFile: "absent.crt", CertFile: "absent.pem"}); err == nil || !strings.Contains(err.Error(), "absent.crt") {
		t.Errorf("New = %v", err)
	}
}

func TestAReplyThatIsNotInTheProtocolIsAnError(t *testing.T) {
	for _, status := range []int{http.StatusOK, http.StatusNotFound, http.StatusFound} {
		if _, err := decodeReply[provider.Status](status, []byte("<html>")); err == nil || errors.Is(err, provider.ErrNotFound) {
			t.Errorf("status %d: %v", status, err)
		}
	}
}

func TestAFloatingAddressIsListedOnceWhileItsHostsAreUpgraded(t *testing.T) {
	released, upgraded := v1alpha1.Ingress{IP: "192.0.2.100"}, v1alpha1.Ingress{IP: "192.0.2.100", IPMode: v1alpha1.IPModeProxy}
	for _, hosts := range [][]v1alpha1.Ingress{{released, upgraded}, {upgraded, released}} {
		var status provider.Status
		for _, ingress := range hosts {
			mergeStatus(&status, provider.Status{Ingress: []v1alpha1.Ingress{ingress}})
		}
		if diff := cmp.Diff([]v1alpha1.Ingress{upgraded}, status.Ingress); diff != "" {
			t.Error(diff)
		}
	}
}

func FuzzReply(f *testing.F) {
	f.Add(200, []byte("\ufeff{\"ingress\":[{\"ip\":\"192.0.2.1\"}]}"))
	f.Add(422, []byte(`{"code":"Conflict","message":"a\u001b\n","heldSpec":{"listeners":[]}}`))
	f.Add(503, []byte(`{"code":"Retry","retryAfterSeconds":-1}`))
	f.Fuzz(func(t *testing.T, status int, body []byte) {
		_, err := decodeReply[provider.Status](status, body)
		if err == nil {
			if status != http.StatusOK {
				t.Errorf("status %d passed for success", status)
			}
			return
		}
		if text := err.Error(); text == "" || len([]rune(text)) > 3*maxTextLength || strings.ContainsFunc(text, unicode.IsControl) {
			t.Errorf("the error reads %q", text)
		}
		if retry, ok := errors.AsType[*provider.RetryError](err); ok && retry.After <= 0 {
			t.Errorf("it is to be retried after %v", retry.After)
		}
	})
}
