package peerproxy

import (
	"errors"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/rest"
	"k8s.io/kube-openapi/pkg/handler3"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
)

func (s *testServer) discover(legacy bool) (found []string) {
	s.Helper()
	client, err := discovery.NewDiscoveryClientForConfig(&rest.Config{Host: s.url, TLSClientConfig: rest.TLSClientConfig{CAData: s.cas[pki.Serving].Cert}})
	must(s.T, err)
	client.UseLegacyDiscovery = legacy
	groups, lists, err := client.ServerGroupsAndResources()
	must(s.T, err)
	for _, group := range groups {
		found = append(found, "prefer "+group.PreferredVersion.GroupVersion)
	}
	for _, list := range lists {
		for _, resource := range list.APIResources {
			found = append(found, list.GroupVersion+"/"+resource.Name+" "+resource.Kind)
		}
	}
	return slices.Sorted(slices.Values(found))
}

func TestDiscoveryIsMergedAndOutlastsAReplica(t *testing.T) {
	c := newCluster(t)
	newer := c.start("new", cats, dogs, "g/v2/cats", "h/v1/birds")
	old := c.start("old", cats)
	// No discovery request is made until the other replica has gone.
	eventually(t, func() error {
		if len(old.catalog.describe(old.routes.Load().remoteOnly)) != 3 {
			return errors.New("the other replica has not been read")
		}
		return nil
	})
	c.publish(newer.self, false)
	newer.stop()
	old.await(dogsPath, http.StatusServiceUnavailable)

	want := []string{
		"g/v1/cats CATS", "g/v1/cats/status CATS", "g/v1/dogs DOGS", "g/v1/dogs/status DOGS",
		"g/v2/cats CATS", "g/v2/cats/status CATS", "h/v1/birds BIRDS", "h/v1/birds/status BIRDS",
		"prefer g/v2", "prefer h/v1",
	}
	for _, legacy := range []bool{false, true} {
		if diff := cmp.Diff(want, old.discover(legacy)); diff != "" {
			t.Errorf("legacy=%v (-want +got):\n%s", legacy, diff)
		}
	}
	if group := decode[metav1.APIGroup](t, old.get("/apis/h")); group.Kind != "APIGroup" || group.PreferredVersion.Version != "v1" {
		t.Errorf("/apis/h is %+v", group)
	}
	etag := old.get("/apis", "Accept", discovery.AcceptV2).header.Get("ETag")
	if got := old.get("/apis", "Accept", discovery.AcceptV2, "If-None-Match", etag); got.code != http.StatusNotModified {
		t.Errorf("with the ETag %s: got %d, want 304", etag, got.code)
	}

	restarted := c.start("old", cats)
	for _, path := range []string{"/apis/h", "/apis/g/v2", "/openapi/v3/apis/g/v2"} {
		wantRetryLater(t, restarted.get(path), "only other replicas serve")
	}
	if got := restarted.get("/apis/g/v3"); got.code != http.StatusNotFound {
		t.Errorf("a version that nobody serves: got %d, want 404", got.code)
	}
}

func TestReplicasOfOneVersionNeverDialEachOther(t *testing.T) {
	c := newCluster(t)
	address, dials := hangUp(t)
	c.publish(peerAt("twin", address, cats), true)
	self := c.start("self", cats)
	for _, path := range []string{"/apis", "/openapi/v3", "/openapi/v3/apis/g/v1", catsPath} {
		self.await(path, http.StatusOK)
	}
	if dials.Load() != 0 {
		t.Errorf("%d dials", dials.Load())
	}
}

func TestOpenAPIComesFromTheReplicaThatServesMost(t *testing.T) {
	c := newCluster(t)
	newer := c.start("new", cats, dogs, "g/v2/cats")
	old := c.start("old", cats, "h/v1/birds")
	index := decode[handler3.OpenAPIV3Discovery](t, old.get("/openapi/v3")).Paths
	for path, want := range map[string]string{"apis/g/v1": "by new", "apis/g/v2": "by new", "apis/h/v1": "by old"} {
		url := index[path].ServerRelativeURL
		// The second URL is that of a client that got the index from another replica.
		for _, url := range []string{url, openAPIRoot + "/" + path + "?hash=other"} {
			if got := old.get(url); got.code != http.StatusOK || !strings.Contains(got.body, want) {
				t.Errorf("%s: got %d %s, want the document %s", url, got.code, got.body, want)
			}
		}
	}
	if got := old.get(index["apis/h/v1"].ServerRelativeURL).header.Get("Cache-Control"); !strings.Contains(got, "immutable") {
		t.Errorf("a local document with its own hash has Cache-Control %q", got)
	}

	c.publish(newer.self, false)
	old.await(dogsPath, http.StatusServiceUnavailable)
	if got := old.get(index["apis/g/v1"].ServerRelativeURL); !strings.Contains(got.body, "by old") {
		t.Errorf("with the other replica down: got %d %s, want the local document", got.code, got.body)
	}
}

func FuzzDocumentPath(f *testing.F) {
	for _, path := range []string{"/apis", "/apis/", "/apis/g", "/apis/g/v1/", "/apis//v1", "/apis/g/v1/x", "/openapi/v3", "/openapi/v3/apis", "/openapi/v3/apis/g/v1"} {
		f.Add(path)
	}
	f.Fuzz(func(t *testing.T, path string) {
		in, openAPI, ok := parseDocumentPath(path)
		want := "/apis/" + in.Group + "/" + in.Version
		if openAPI && in == (scope{}) {
			want = openAPIRoot
		} else if openAPI {
			want = openAPIRoot + want
		}
		if ok && strings.TrimRight(path, "/") != strings.TrimRight(want, "/") {
			t.Errorf("%q was read as %q", path, want)
		}
	})
}
