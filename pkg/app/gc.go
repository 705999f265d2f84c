package app

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

// baseGarbage is how much garbage may build up between collections, on top of the part that grows
// with the heap.
const baseGarbage = 48 << 20

// gcPercent returns the GOGC that lets the heap grow by baseGarbage plus 25% of the live heap. It
// is at most 425.
func gcPercent(live uint64) int {
	return 25 + int(100*baseGarbage/max(live, baseGarbage/4))
}

// tuneGC fits GOGC to the size of the heap after every collection, unless the user has set it.
//
// By default the heap doubles between collections. A server with few peers then
// collects many times a second under load, and one with thousands of connections,
// all of which stay live, needs twice the memory that it uses.
func tuneGC() {
	if os.Getenv("GOGC") == "" {
		adjustGC(struct{}{})
	}
}

func adjustGC(struct{}) {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	debug.SetGCPercent(gcPercent(live[0].Value.Uint64()))
	// Run again when the next collection frees this object. It is a pointer because the runtime
	// batches tiny pointer-free objects, whose cleanups may then never run.
	runtime.AddCleanup(new(*byte), adjustGC, struct{}{})
}
