// Package gcpace fits the pace of Go's garbage collector to the size of the heap.
//
// By default the heap doubles between collections. A server with few peers then
// collects many times a second under load, and one with thousands of connections,
// all of which stay live, needs twice the memory that it uses.
package gcpace

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

// baseGarbage may pile up however small the heap is.
const baseGarbage = 48 << 20

// percent lets the heap grow by baseGarbage plus half of what is live.
func percent(live uint64) int {
	return 50 + int(100*baseGarbage/max(live, baseGarbage/4))
}

// Start sets the pace anew after every collection, unless GOGC has set it.
func Start() {
	if os.Getenv("GOGC") == "" {
		adjust(struct{}{})
	}
}

func adjust(struct{}) {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	debug.SetGCPercent(percent(live[0].Value.Uint64()))
	// The next collection frees this. It is a pointer because smaller objects share a slot.
	runtime.AddCleanup(new(*byte), adjust, struct{}{})
}
