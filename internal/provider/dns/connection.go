package dns

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"time"

	"github.com/miekg/dns"
)

const (
	// exchangeTimeout bounds connecting, and the wait for each reply.
	exchangeTimeout = 5 * time.Second
	// maxClockSkew is the one that RFC 8945 recommends.
	maxClockSkew = 300 * time.Second
)

// connection is a TCP connection to the zone's server, on which every message is signed. It serves one call.
type connection struct {
	net.Conn
	server, zone string
	key          key
}

// connect reads the key file each time, so that a rotated key needs no restart.
func (p *Provider) connect(ctx context.Context) (*connection, error) {
	k, err := readKey(p.keyFile)
	if err != nil {
		return nil, err
	}
	c := &connection{server: p.server, zone: p.zone, key: k}
	dialer := net.Dialer{Timeout: exchangeTimeout}
	if c.Conn, err = dialer.DialContext(ctx, "tcp", p.server); err != nil {
		return nil, c.errorf("cannot be reached: %w", networkCause(err))
	}
	return c, nil
}

// exchange returns a reply only if the server has signed it. The caller must look at its Rcode.
func (c *connection) exchange(ctx context.Context, request *dns.Msg) (*dns.Msg, error) {
	// The library honours a context's deadline, but not its cancellation.
	defer context.AfterFunc(ctx, func() { _ = c.Close() })()
	request.SetTsig(c.key.name, c.key.algorithm, uint16(maxClockSkew.Seconds()), time.Now().Unix())
	client := dns.Client{Timeout: exchangeTimeout, TsigSecret: map[string]string{c.key.name: c.key.secret}}
	// A dns.Conn that is used again chains each signature to the one before, which servers reject.
	reply, _, err := client.ExchangeWithConnContext(ctx, request, &dns.Conn{Conn: c.Conn})
	switch {
	case err != nil && ctx.Err() != nil:
		return nil, c.errorf("did not answer: %w", ctx.Err())
	case reply == nil:
		return nil, c.errorf("did not answer: %w", networkCause(err))
	}
	if err := c.checkSignature(reply, err); err != nil {
		return nil, err
	}
	return reply, nil
}

// checkSignature explains why a reply cannot be trusted. readErr is the library's verdict on it.
func (c *connection) checkSignature(reply *dns.Msg, readErr error) error {
	switch signature := reply.IsTsig(); {
	case signature == nil && readErr == nil:
		// The library verifies a signature only if there is one.
		return c.errorf("answered %s without a signature; it must be the zone's primary, and have the key %s", rcodeName(reply.Rcode), c.key)
	case signature == nil:
		return c.errorf("sent a reply that cannot be read: %w", readErr)
	case signature.Error == dns.RcodeBadKey:
		return c.errorf("does not know the key %s (BADKEY); its name and algorithm must be the same there as in tsigKeyFile", c.key)
	case signature.Error == dns.RcodeBadSig:
		return c.errorf("has another secret for the key %s than tsigKeyFile has (BADSIG)", c.key)
	case signature.Error == dns.RcodeBadTime || errors.Is(readErr, dns.ErrTime):
		return c.errorf("has a clock that is %s this machine's (BADTIME); they may differ by at most %v", describeSkew(signature, time.Now()), maxClockSkew)
	case signature.Error != dns.RcodeSuccess:
		return c.errorf("rejected the signature of the key %s (%s)", c.key, rcodeName(int(signature.Error)))
	case reply.Rcode == dns.RcodeNotAuth:
		return c.notAuthoritative(reply)
	case readErr != nil:
		return c.errorf("sent a reply that fails the check with the key %s: %w", c.key, readErr)
	}
	return nil
}

// describeSkew rounds to minutes, so that the binding's condition does not change at each retry.
func describeSkew(signature *dns.TSIG, now time.Time) string {
	ours, theirs := now, time.Unix(int64(signature.TimeSigned), 0)
	// A BADTIME reply is signed with the request's time, and has the server's own in OtherData.
	if seconds, err := strconv.ParseInt(signature.OtherData, 16, 64); err == nil {
		ours, theirs = theirs, time.Unix(seconds, 0)
	}
	skew := theirs.Sub(ours).Round(time.Minute)
	if skew < 0 {
		return fmt.Sprintf("%.0f minutes behind", -skew.Minutes())
	}
	return fmt.Sprintf("%.0f minutes ahead of", skew.Minutes())
}

func (c *connection) notAuthoritative(reply *dns.Msg) error {
	return c.errorf("is not authoritative for a zone named %s (%s); check the settings server and zone", withoutDot(c.zone), rcodeName(reply.Rcode))
}

func (c *connection) errorf(format string, args ...any) error {
	return fmt.Errorf("the DNS server %s %w", c.server, fmt.Errorf(format, args...))
}

// networkCause drops the addresses from an error. The local port differs at each retry, and would change the binding's condition.
func networkCause(err error) error {
	if errors.Is(err, io.EOF) {
		return errors.New("it closed the connection")
	}
	if lookup, ok := errors.AsType[*net.DNSError](err); ok && lookup.IsNotFound {
		return errors.New("its name is not found")
	} else if ok {
		return errors.New("its name cannot be looked up")
	}
	if system, ok := errors.AsType[*os.SyscallError](err); ok {
		return system.Err
	}
	if operation, ok := errors.AsType[*net.OpError](err); ok {
		return operation.Err
	}
	return err
}

func rcodeName(rcode int) string {
	if name, ok := dns.RcodeToString[rcode]; ok {
		return name
	}
	return fmt.Sprint("RCODE", rcode)
}
