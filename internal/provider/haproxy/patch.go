package haproxy

// The configuration, the state file and its copy each hold every balancer, and must be right after each change:
// anyone may reload HAProxy, and the first release reads no other state. This file changes one balancer in them.

import (
	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/internal/patchfile"
)

// patcher saves the changes that need no reload. After any other change it must be made anew.
type patcher struct {
	config, state patchfile.Text
	files         []*patchfile.File
	buffer        []byte
}

func newPatcher(dir *directory, all balancers) *patcher {
	p, sorted := &patcher{}, hostlb.Sorted(all)
	// The time for the first checks in this head follows the number of servers, but need not be exact.
	p.config.Append(all.configHead())
	p.state.Append([]byte(stateHead))
	for i, b := range sorted {
		p.buffer = b.appendConfig(p.buffer[:0])
		p.config.AppendPart(b.ID, p.buffer)
		p.state.Append([]byte(beforeEntry(i)))
		p.buffer = b.appendEntry(p.buffer[:0])
		p.state.AppendPart(b.ID, p.buffer)
	}
	// HAProxy refuses a last line that has no end, even if it has only spaces.
	p.config.Append([]byte("\n"))
	p.state.Append([]byte(stateTail))
	p.files = []*patchfile.File{
		patchfile.New(dir.path(configFile), &p.config),
		patchfile.New(dir.path(copyFile), &p.state),
		patchfile.New(dir.path(stateFile), &p.state),
	}
	return p
}

// dropPatcher also removes its spares, since on a full disk a whole save needs their space.
func (d *driver) dropPatcher() {
	d.patcher = nil
	for _, name := range []string{configFile, copyFile, stateFile} {
		patchfile.RemoveSpare(d.dir.path(name))
	}
}

func (p *patcher) save(changed balancers) error {
	for id, b := range changed {
		p.buffer = b.appendConfig(p.buffer[:0])
		p.config.Replace(id, p.buffer)
		p.buffer = b.appendEntry(p.buffer[:0])
		p.state.Replace(id, p.buffer)
	}
	return patchfile.Save(p.files...)
}
