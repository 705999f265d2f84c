// Package agent implements peer-agent, which runs on Linux.
package agent
