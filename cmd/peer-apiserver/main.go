// Command peer-apiserver serves PeerEndpoints and LBBindings, and drives load balancers from them.
package main

import "github.com/peer-apiserver/peer-apiserver/pkg/app"

func main() { app.Main() }
