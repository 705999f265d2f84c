package join

import (
	"context"
	"fmt"
)

// HandOver is for a command that starts the process which will own the state directory, and so only
// reads that. It returns the token if that process needs it, and a function that says when the process
// has joined with it. Both are nil if there is no token, or if the servers accept the machine's key.
func HandOver(ctx context.Context, config Config) (token *Token, joined func() bool, err error) {
	if token, err = config.Read(config.Role); token == nil {
		return nil, nil, err
	}
	m := &Machine{config: config, token: token}
	if m.state, err = readState(config.Dir); err == nil && m.state.Grant != nil {
		var refused bool
		if refused, err = m.keyIsRefused(ctx); err == nil && !refused {
			return nil, nil, nil
		}
	}
	if err != nil {
		return nil, nil, fmt.Errorf("this machine has joined before, with %s: %w", config.Dir, err)
	}
	return token, func() bool {
		current, err := readState(config.Dir)
		return err == nil && current.Grant != nil && current.Key != m.state.Key
	}, nil
}

// keyIsRefused asks for a renewal, and throws the new certificate away.
func (m *Machine) keyIsRefused(ctx context.Context) (bool, error) {
	c, err := m.state.credentials()
	if err != nil {
		return false, fmt.Errorf("%w; %s", err, m.howToStartAfresh())
	}
	if !c.sameInstallation(m.token) {
		return false, m.errForeignToken(c)
	}
	transport, err := m.renewalTransport(c)
	if err != nil {
		return false, err
	}
	if _, err = call(ctx, transport, PathRenew, nil); err != nil && !mustJoinAgain(err) {
		return false, fmt.Errorf("cannot ask whether its key is still good: %w; to keep that key, leave the token out", err)
	}
	return err != nil, nil
}
