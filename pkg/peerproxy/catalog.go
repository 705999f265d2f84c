package peerproxy

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	apidiscoveryv2 "k8s.io/api/apidiscovery/v2"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/discovery"
	"k8s.io/klog/v2"
)

type descriptions map[schema.GroupVersionResource]apidiscoveryv2.APIResourceDiscovery

// catalog caches the other replicas' discovery entries for the resources that only they serve. An
// entry is kept while its replica is down. Otherwise the resource would drop out of discovery, and
// the namespace controller would skip its objects when it deletes a namespace.
type catalog struct {
	mu           sync.Mutex
	descriptions descriptions
	// read has the revisions of the replicas whose discovery has been read.
	read []string
}

func (c *catalog) add(from *replica, list *apidiscoveryv2.APIGroupDiscoveryList, wanted resourceSet) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, group := range list.Items {
		for _, version := range group.Versions {
			for _, resource := range version.Resources {
				gvr := schema.GroupVersionResource{Group: group.Name, Version: version.Version, Resource: resource.Resource}
				if wanted.has(gvr) {
					c.descriptions[gvr] = resource
				}
			}
		}
	}
	c.read = append(c.read, from.revision)
}

func (c *catalog) hasRead(r *replica) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Contains(c.read, r.revision)
}

func (c *catalog) describe(resources resourceSet) descriptions {
	c.mu.Lock()
	defer c.mu.Unlock()
	found := descriptions{}
	for gvr, description := range c.descriptions {
		if resources.has(gvr) {
			found[gvr] = description
		}
	}
	return found
}

// prune forgets the resources and replicas that r no longer has.
func (c *catalog) prune(r *routes) {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.descriptions, func(gvr schema.GroupVersionResource, _ apidiscoveryv2.APIResourceDiscovery) bool {
		return !r.remoteOnly.has(gvr)
	})
	c.read = slices.DeleteFunc(c.read, func(revision string) bool {
		return !slices.ContainsFunc(r.live, func(live *replica) bool { return live.revision == revision })
	})
}

// fillCatalog retries until the discovery of every live replica has been read, or the routes have
// changed.
func (p *Proxy) fillCatalog(ctx context.Context, r *routes) {
	_ = wait.PollUntilContextCancel(ctx, time.Second, true, func(ctx context.Context) (bool, error) {
		p.readReplicas(ctx, r)
		return p.routes.Load() != r || !slices.ContainsFunc(r.live, func(live *replica) bool { return !p.catalog.hasRead(live) }), nil
	})
}

// readReplicas reads the discovery of the live replicas that have yet to be read.
func (p *Proxy) readReplicas(ctx context.Context, r *routes) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	var reads sync.WaitGroup
	for _, replica := range r.live {
		if p.catalog.hasRead(replica) || replica.failedRecently() {
			continue
		}
		reads.Go(func() {
			list, err := p.fetchDiscovery(ctx, replica)
			if err != nil {
				replica.markFailed()
				klog.FromContext(ctx).Error(err, "Cannot read what another replica serves", "replica", replica.name, "address", replica.address)
				return
			}
			p.catalog.add(replica, list, r.remoteOnly)
		})
	}
	reads.Wait()
}

func (p *Proxy) fetchDiscovery(ctx context.Context, from *replica) (*apidiscoveryv2.APIGroupDiscoveryList, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "/apis", nil)
	if err != nil {
		return nil, err
	}
	req.Header.Set("Accept", discovery.AcceptV2)
	req.Header.Set(userHeader, encodeUser(replicaUser))
	response, err := failoverTransport{p, []*replica{from}}.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("GET /apis: %s", response.Status)
	}
	list := &apidiscoveryv2.APIGroupDiscoveryList{}
	return list, json.NewDecoder(response.Body).Decode(list)
}
