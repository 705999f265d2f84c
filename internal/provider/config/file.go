// Package config reads the --provider-config file and opens the providers that it names.
// Its Caller applies the allow list, a deadline and panic recovery to each call to them.
package config

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
	strictjson "sigs.k8s.io/json"
	"sigs.k8s.io/yaml"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/cloud"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/dns"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/haproxy"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/proxy"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/service"
)

const (
	apiVersion   = "config.peer-apiserver.io/v1alpha1"
	kind         = "ProviderConfiguration"
	maxFileBytes = 1 << 20
)

// Configuration is the content of the --provider-config file.
type Configuration struct {
	metav1.TypeMeta `json:",inline"`
	// Default is the provider of a binding that names none. Empty means the only one, if there is just one.
	Default   string  `json:"default,omitempty"`
	Providers []Entry `json:"providers"`

	// Warnings describe settings that are valid, but may not mean what the file's author intended.
	Warnings []error `json:"-"`
}

// Entry is one provider: a name, and exactly one kind.
type Entry struct {
	Name    string          `json:"name"`
	Proxy   *proxy.Config   `json:"proxy,omitempty"`
	HAProxy *haproxy.Config `json:"haproxy,omitempty"`
	Remote  *remote.Config  `json:"remote,omitempty"`
	Service *service.Config `json:"service,omitempty"`
	DNS     *dns.Config     `json:"dns,omitempty"`
	Cloud   *cloud.Config   `json:"cloud,omitempty"`
	Allow   Allow           `json:"allow"`
}

// OnlyPublishes says that the provider publishes its backends' own addresses, and so has none to give to a Service.
func (e *Entry) OnlyPublishes() bool { return e.Service != nil || e.DNS != nil }

// Load reads a file. It does not validate what the file says.
func Load(path string) (*Configuration, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFileBytes+1))
	if err != nil {
		return nil, err
	}
	return decode(data)
}

func decode(data []byte) (*Configuration, error) {
	if len(data) > maxFileBytes {
		return nil, fmt.Errorf("the file is larger than %d bytes", maxFileBytes)
	}
	// Editors on Windows add a byte order mark, and some write UTF-16.
	text := transform.NewReader(bytes.NewReader(data), unicode.BOMOverride(transform.Nop))
	var found []byte
	for documents := utilyaml.NewYAMLReader(bufio.NewReader(text)); ; {
		document, err := documents.Read()
		if errors.Is(err, io.EOF) {
			break
		}
		if err == nil {
			document, err = yaml.YAMLToJSONStrict(document)
		}
		switch {
		case err != nil:
			return nil, err
		case string(document) == "null":
		case found != nil:
			return nil, errors.New("the file has more than one document; list all providers in one")
		default:
			found = document
		}
	}
	if found == nil {
		return nil, fmt.Errorf("the file is empty, and must contain a %s", kind)
	}
	config := &Configuration{}
	strictErrs, err := strictjson.UnmarshalStrict(found, config)
	if err != nil {
		return nil, err
	}
	if config.APIVersion != apiVersion || config.Kind != kind {
		return nil, fmt.Errorf("the file must have apiVersion %s and kind %s, not %q and %q", apiVersion, kind, config.APIVersion, config.Kind)
	}
	return config, errors.Join(append(strictErrs, config.readValuelessKeys(found))...)
}

// Validate returns all that is wrong with the configuration, for a server that has a host cluster or not.
func (c *Configuration) Validate(hasHostCluster bool) field.ErrorList {
	var errs field.ErrorList
	path, names := field.NewPath("providers"), sets.New[string]()
	if len(c.Providers) == 0 {
		errs = append(errs, field.Required(path, "list at least one provider"))
	}
	for i, entry := range c.Providers {
		if names.Has(entry.Name) {
			errs = append(errs, field.Duplicate(path.Index(i).Child("name"), entry.Name))
		}
		names.Insert(entry.Name)
		errs = append(errs, entry.validate(path.Index(i), hasHostCluster)...)
	}
	if c.Default != "" && !names.Has(c.Default) {
		errs = append(errs, field.NotSupported(field.NewPath("default"), c.Default, sets.List(names)))
	}
	return errs
}

// validator is the configuration of one kind of provider.
type validator interface {
	Validate(*field.Path) field.ErrorList
}

func (e *Entry) validate(path *field.Path, hasHostCluster bool) field.ErrorList {
	errs := e.Allow.Validate(path.Child("allow"))
	if len(validation.IsDNS1123Label(e.Name)) > 0 {
		errs = append(errs, field.Invalid(path.Child("name"), e.Name, "must be at most 63 lower-case letters, digits and inner hyphens"))
	}
	kinds := 0
	add := func(given bool, name string, config validator) {
		if given {
			kinds++
			errs = append(errs, config.Validate(path.Child(name))...)
		}
	}
	add(e.Proxy != nil, "proxy", e.Proxy)
	add(e.HAProxy != nil, "haproxy", e.HAProxy)
	add(e.Remote != nil, "remote", e.Remote)
	add(e.Cloud != nil, "cloud", e.Cloud)
	add(e.Service != nil, "service", e.Service)
	add(e.DNS != nil, "dns", e.DNS)
	if e.Service != nil && !hasHostCluster {
		errs = append(errs, field.Forbidden(path.Child("service"), "needs a host cluster, and cannot be used with --standalone"))
	}
	if kinds != 1 {
		errs = append(errs, field.Invalid(path, e.Name, "must have exactly one of proxy, haproxy, remote, service, dns and cloud; write one with no settings as proxy: {}"))
	}
	return errs
}
