package agent

import (
	"context"
	"errors"
	"os"
	"syscall"

	"k8s.io/klog/v2"
)

// supervise runs the agent's whole life, and returns its exit status. command is
// nil beside a service.
func supervise(ctx context.Context, m *member, command *process, signals <-chan os.Signal) int {
	logger := klog.FromContext(ctx)
	holding, release := context.WithCancel(ctx)
	released := make(chan struct{})
	go func() {
		defer close(released)
		m.run(holding)
	}()
	defer func() {
		release()
		<-released
	}()

	var exited <-chan struct{}
	if command != nil {
		exited = command.exited
	}
	// phase ends with its context, at a signal to stop, or when the command exits.
	phase := func(ctx context.Context) error {
		for {
			select {
			case <-ctx.Done():
				return nil
			case <-exited:
				return errors.New("the command has exited")
			case received := <-signals:
				if received == syscall.SIGTERM || received == syscall.SIGINT {
					return errors.New("received signal: " + received.String())
				}
				if number, ok := received.(syscall.Signal); ok && command != nil {
					command.signal(number)
				}
			}
		}
	}

	reason := phase(ctx)
	if command != nil && command.hasExited() {
		logger.Info("The command exited by itself; releasing the lease", "status", command.status)
		command.kill()
		return command.status
	}

	logger.Info("Draining", "reason", reason, "timeout", m.config.drainTimeout)
	draining, endDrain := context.WithTimeout(ctx, m.config.drainTimeout)
	defer endDrain()
	drained := make(chan error, 1)
	go func() {
		defer endDrain()
		drained <- m.drain(draining)
	}()
	cut := phase(draining)
	endDrain()
	if err := <-drained; err == nil {
		logger.Info("Drained")
	} else if cut != nil {
		logger.Info("No longer waiting for the drain", "reason", cut)
	} else {
		logger.Error(err, "Stopping without a finished drain")
	}
	if command == nil {
		return 0
	}

	stopping, endStop := context.WithTimeout(ctx, m.config.stopTimeout)
	defer endStop()
	go func() {
		defer endStop()
		command.terminate()
	}()
	exited = nil // its children have until the timeout too
	_ = phase(stopping)
	if !command.hasExited() {
		logger.Info("Killing the command, which has not stopped")
	}
	command.kill()
	logger.Info("The command has stopped", "status", command.status)
	return command.status
}
