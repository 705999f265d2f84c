package recordingcloud

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"time"

	cloudprovider "k8s.io/cloud-provider"
	"k8s.io/cloud-provider/api"
)

// Summary describes a Cloud briefly enough to be polled during a benchmark.
type Summary struct {
	Calls int
	// BySize maps a number of Nodes to how many balancers have that many.
	BySize map[int]int
	// Changed is when the latest Ensure or Update of an existing balancer ended.
	Changed time.Time
}

// answer is a reply as sent over HTTP. It keeps the kinds of error that a controller treats differently.
type answer struct {
	Reply      reply
	Error      string
	RetryAfter time.Duration
	Elsewhere  bool
}

// Handler serves c to providers in other processes, and to Summarize.
func (c *Cloud) Handler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /call", func(w http.ResponseWriter, req *http.Request) {
		var call Call
		if err := json.NewDecoder(req.Body).Decode(&call); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		reply, err := c.do(req.Context(), call)
		out := answer{Reply: reply, Elsewhere: errors.Is(err, cloudprovider.ImplementedElsewhere)}
		if err != nil {
			out.Error = err.Error()
		}
		if retry, ok := errors.AsType[*api.RetryError](err); ok {
			out.RetryAfter = retry.RetryAfter()
		}
		_ = json.NewEncoder(w).Encode(out)
	})
	mux.HandleFunc("POST /summary", func(w http.ResponseWriter, _ *http.Request) {
		_ = json.NewEncoder(w).Encode(c.summary())
	})
	return mux
}

func (c *Cloud) summary() Summary {
	c.mu.Lock()
	defer c.mu.Unlock()
	summary := Summary{Calls: len(c.records), BySize: map[int]int{}}
	for _, balancer := range c.balancers {
		summary.BySize[len(balancer.Nodes)]++
		if balancer.changed.After(summary.Changed) {
			summary.Changed = balancer.changed
		}
	}
	return summary
}

// Summarize asks the Cloud that is served at url.
func Summarize(ctx context.Context, url string) (Summary, error) {
	var summary Summary
	err := remote(url).post(ctx, "/summary", nil, &summary)
	return summary, err
}

type remote string

func (r remote) do(ctx context.Context, call Call) (reply, error) {
	var out answer
	switch err := r.post(ctx, "/call", call, &out); {
	case err != nil:
		return reply{}, err
	case out.Error == cloudprovider.ImplementedElsewhere.Error():
		return reply{}, cloudprovider.ImplementedElsewhere
	case out.Elsewhere:
		return reply{}, fmt.Errorf("wrapped: %w", cloudprovider.ImplementedElsewhere)
	case out.RetryAfter > 0:
		return reply{}, api.NewRetryError(out.Error, out.RetryAfter)
	case out.Error != "":
		return reply{}, errors.New(out.Error)
	}
	return out.Reply, nil
}

func (r remote) post(ctx context.Context, path string, in, out any) error {
	body, err := json.Marshal(in)
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, string(r)+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s%s: %s", r, path, response.Status)
	}
	return json.NewDecoder(response.Body).Decode(out)
}
