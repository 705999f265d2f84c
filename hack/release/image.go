package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

const (
	nonRoot  = 65532
	caBundle = "/etc/ssl/certs/ca-certificates.crt"
)

// image saves a single platform's image to a file. With push, it pushes a multi-platform index instead.
func (r release) image(reference string, push bool) error {
	tag, err := name.NewTag(reference)
	if err != nil {
		return fmt.Errorf("IMAGE: %w", err)
	}
	if !push && len(r.platforms) > 1 {
		return errors.New("a saved image has one platform; set PUSH=1 for more")
	}
	index := mutate.IndexMediaType(empty.Index, types.DockerManifestList)
	for _, p := range r.platforms {
		image, err := r.imageFor(p)
		if err != nil {
			return err
		}
		if !push {
			path := filepath.Join(outputDir, "peer-apiserver-image.tar")
			fmt.Println(path, "holds", reference)
			return tarball.WriteToFile(path, tag, image)
		}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: image, Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: p.os, Architecture: p.arch}}})
	}
	return remote.WriteIndex(tag, index, remote.WithAuthFromKeychain(authn.DefaultKeychain))
}

// imageFor builds the same image as the Dockerfile. It has no base image, so it needs no network.
func (r release) imageFor(p platform) (v1.Image, error) {
	files, err := r.build(p, "peer-apiserver")
	if err != nil {
		return nil, err
	}
	server, err := readEntry("usr/bin/peer-apiserver", files[0], 0o755)
	if err != nil {
		return nil, err
	}
	roots, err := readEntry(caBundle[1:], cmp.Or(os.Getenv("SSL_CERT_FILE"), caBundle), 0o644)
	if err != nil {
		return nil, fmt.Errorf("the image takes the CAs that verify clouds from this machine; set SSL_CERT_FILE to a bundle: %w", err)
	}
	var entries []entry
	for _, dir := range []string{"etc/", "etc/ssl/", "etc/ssl/certs/", "usr/", "usr/bin/", "var/", "var/lib/"} {
		entries = append(entries, entry{name: dir, mode: 0o755})
	}
	var content bytes.Buffer
	if err := writeTar(&content, append(entries, roots, server, entry{name: "var/lib/peer-apiserver/", mode: 0o700, owner: nonRoot})); err != nil {
		return nil, err
	}
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(content.Bytes())), nil })
	if err != nil {
		return nil, err
	}
	base, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: p.os, Architecture: p.arch, RootFS: v1.RootFS{Type: "layers"}, Config: v1.Config{
		Entrypoint: []string{"/usr/bin/peer-apiserver"},
		Env:        []string{"PATH=/usr/bin"},
		User:       fmt.Sprintf("%d:%d", nonRoot, nonRoot),
		Labels:     map[string]string{"org.opencontainers.image.version": r.version, "org.opencontainers.image.licenses": "Apache-2.0"},
	}})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(base, layer)
}
