package overload

import "os"

// cpuProbe finds the moments at which this process has caught up with its network.
//
// The Go scheduler polls the network when it has nothing else to run, or else every 10 ms, and queues
// what it finds behind the work that it has. So a byte sent through a pipe comes back within microseconds
// in an idle process, and in a busy one only once the requests that arrived earlier have had their turn.
type cpuProbe struct{ read, write *os.File }

func newCPUProbe() (*cpuProbe, error) {
	read, write, err := os.Pipe()
	return &cpuProbe{read, write}, err
}

// wait returns after one round trip through the scheduler's network poller. It fails once the probe is closed.
func (p *cpuProbe) wait() error {
	raw, err := p.read.SyscallConn()
	if err != nil {
		return err
	}
	var (
		buffer   [1]byte
		sent     bool
		writeErr error
	)
	// A plain Read would find the byte at once. Returning false makes this one wait for the poller.
	err = raw.Read(func(uintptr) bool {
		if sent {
			return true
		}
		_, writeErr = p.write.Write(buffer[:])
		sent = true
		return writeErr != nil
	})
	if err != nil {
		return err
	}
	if writeErr != nil {
		return writeErr
	}
	_, err = p.read.Read(buffer[:])
	return err
}

func (p *cpuProbe) close() {
	_ = p.read.Close()
	_ = p.write.Close()
}
