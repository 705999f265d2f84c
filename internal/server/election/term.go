package election

import (
	"context"
	"strconv"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
)

// nextTerm numbers a term that has just been won. Balancer hosts store the highest
// term and refuse lower ones, so the number must rise even when etcd is wiped or restored.
// It is therefore the time, or the stored number plus one if the clock is behind.
func (e *Elector) nextTerm(ctx context.Context, election *concurrency.Election) (int64, error) {
	// Set a deadline: these calls can hang on one etcd member while renewals through another keep ctx alive.
	ctx, cancel := context.WithTimeout(ctx, validity)
	defer cancel()
	stored, err := e.storedTerm(ctx)
	if err != nil {
		return 0, err
	}
	number := max(time.Now().UnixMilli(), stored+1)
	// Set this before the write, which may take effect although it fails.
	e.lastTerm = number
	stillLeading := clientv3.Compare(clientv3.CreateRevision(election.Key()), "=", election.Rev())
	response, err := e.Client.Txn(ctx).If(stillLeading).Then(clientv3.OpPut(e.termKey(), strconv.FormatInt(number, 10))).Commit()
	if err == nil && !response.Succeeded {
		err = errDeposed
	}
	return number, err
}

func (e *Elector) termKey() string { return e.Prefix + "/term" }

// storedTerm returns the latest term of any replica, and calls Replaced if it is later than this replica's.
func (e *Elector) storedTerm(ctx context.Context) (int64, error) {
	response, err := e.Client.Get(ctx, e.termKey())
	if err != nil || len(response.Kvs) == 0 {
		return 0, err
	}
	stored, _ := strconv.ParseInt(string(response.Kvs[0].Value), 10, 64)
	if e.lastTerm != 0 && stored > e.lastTerm {
		if e.lastTerm = 0; e.Replaced != nil {
			e.Replaced(ctx)
		}
	}
	return stored, nil
}
