package app

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

// baseGarbage may pile up however small the heap is.
const baseGarbage = 48 << 20

// gcPercent lets the heap grow by baseGarbage plus half of what is live.
func gcPercent(live uint64) int {
	return 50 + int(100*baseGarbage/max(live, baseGarbage/4))
}

// paceGC fits GOGC to the size of the heap after every collection, unless the user has set it.
//
// By default the heap doubles between collections. A server with few peers then
// collects many times a second under load, and one with thousands of connections,
// all of which stay live, needs twice the memory that it uses.
func paceGC() {
	if os.Getenv("GOGC") == "" {
		adjustGC(struct{}{})
	}
}

func adjustGC(struct{}) {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	debug.SetGCPercent(gcPercent(live[0].Value.Uint64()))
	// The next collection frees this. It is a pointer because smaller objects share a slot.
	runtime.AddCleanup(new(*byte), adjustGC, struct{}{})
}
