//go:build e2e

package fleet

// Machine describes a peer that joins with a token. Only today's fleet has the RPC for it, Machines.Join.
type Machine struct {
	Name, Token, StateDir string
	ServingCA             []byte
}
