package haproxy

import (
	"cmp"
	"fmt"
	"net/netip"
	"strconv"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
)

// This file undoes changes that were made by hand through the runtime socket.

// reopenFrontends undoes "disable frontend". Only a reload undoes "shutdown frontend", so that is an errRefused.
func (p *process) reopenFrontends(b *balancer) error {
	rows, err := p.stats(b, statFrontends)
	if err != nil {
		return err
	}
	for _, row := range rows {
		switch row.status {
		case "PAUSED":
			if err := p.runtime.do("enable frontend " + row.key.proxy); err != nil {
				return err
			}
		case "STOP":
			return fmt.Errorf("%w to listen: frontend %s has been shut down", errRefused, row.key.proxy)
		}
	}
	return nil
}

// liftLimits undoes "set maxconn" and "set rate-limit" for the process and the frontends. The configuration sets neither.
func (p *process) liftLimits(b *balancer) error {
	if b.Parked != nil {
		return nil
	}
	info, err := p.runtime.ask("show info")
	if err != nil {
		return err
	}
	rows, err := p.stats(b, statFrontends)
	if err != nil {
		return err
	}
	for _, command := range limitCommands(info, rows) {
		if err := p.runtime.do(command); err != nil {
			return err
		}
	}
	return nil
}

// limitCommands returns the commands that lift the limits in the replies to "show info" and "show stat".
func limitCommands(info string, rows []statRow) []string {
	var commands []string
	// HAProxy derives this from its file descriptors, and gives it to each frontend too.
	initial := infoField(info, "Hard_maxconn")
	if infoField(info, "Maxconn") != initial {
		commands = append(commands, "set maxconn global "+initial)
	}
	if infoField(info, "ConnRateLimit") != "0" {
		commands = append(commands, "set rate-limit connections global 0")
	}
	if infoField(info, "SessRateLimit") != "0" {
		commands = append(commands, "set rate-limit sessions global 0")
	}
	for _, row := range rows {
		if row.limit != initial {
			commands = append(commands, fmt.Sprintf("set maxconn frontend %s %s", row.key.proxy, initial))
		}
	}
	return commands
}

// checkTargetSteps returns the steps that point a check at the right address and port,
// after a change by hand or a change of the port in the binding or the peer.
func checkTargetSteps(l liveServer, s *hostlb.Server) (steps []step) {
	if address, err := netip.ParseAddr(l.checkAddress); err == nil && address != s.Target.Addr() {
		steps = append(steps, step{set(l.key, fmt.Sprint("check-addr ", s.Target.Addr()))})
	}
	port, _ := strconv.Atoi(l.checkPort)
	if cmp.Or(port, int(s.Target.Port())) != int(s.CheckPort) {
		steps = append(steps, step{set(l.key, fmt.Sprint("check-port ", s.CheckPort))})
	}
	return steps
}
