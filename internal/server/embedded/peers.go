package embedded

import (
	"crypto/tls"
	"net"
	"net/http"
	"net/url"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/server/v3/etcdserver/api/etcdhttp"
	"go.etcd.io/etcd/server/v3/etcdserver/api/rafthttp"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
)

func peerTLS(dataDir string) transport.TLSInfo {
	credential := datadir.MemberCredential(dataDir)
	return transport.TLSInfo{
		CertFile: credential, KeyFile: credential, TrustedCAFile: datadir.MemberCA(dataDir), ClientCertAuth: true,
		ServerName: MemberServerName, SkipClientSANVerify: true, MinVersion: tls.VersionTLS13,
	}
}

// ListenForPeers opens a port that admits only the certificates of members. etcd could open it only
// at its start, and a lone server must have no such port until a replica joins.
func ListenForPeers(dataDir, address string) (net.Listener, error) {
	return rafthttp.NewListener(url.URL{Scheme: "https", Host: address}, new(peerTLS(dataDir)))
}

// PeerHandler answers the other members' etcds.
func (e *Etcd) PeerHandler() http.Handler {
	return etcdhttp.NewPeerHandler(e.Server.Logger(), e.Server)
}
