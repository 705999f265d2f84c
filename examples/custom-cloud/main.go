// Command custom-cloud is peer-apiserver with another cloud linked in.
package main

import (
	"github.com/peer-apiserver/peer-apiserver/pkg/app"

	// Put your cloud's package here: the one that calls RegisterCloudProvider.
	_ "github.com/peer-apiserver/peer-apiserver/test/recordingcloud"
)

func main() { app.Main() }
