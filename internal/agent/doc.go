// Package agent implements peer-agent, which runs on Linux.
//
// The service is the program that the agent makes a peer, and the server is the peer-apiserver. The
// command is the service when the agent runs it as a child process. Main parses the flags, a
// reporter probes the service and sends heartbeats, and supervise handles signals and the order of
// shutdown.
package agent
