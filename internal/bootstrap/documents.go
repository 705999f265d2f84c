package bootstrap

// This file reads the API's objects out of a manifest.

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	yamlstream "go.yaml.in/yaml/v2"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation/field"
	strictjson "sigs.k8s.io/json"
	"sigs.k8s.io/yaml"

	"github.com/peer-apiserver/peer-apiserver/internal/cidr"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/install"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/validation"
)

var scheme = func() *runtime.Scheme {
	s := runtime.NewScheme()
	install.Install(s)
	return s
}()

// located is an object, with the words that lead a user to it.
type located[T runtime.Object] struct {
	object T
	place  string
}

// contents is the valid objects of a manifest, and the mistakes in the rest.
type contents struct {
	bindings  []located[*v1alpha1.LBBinding]
	peers     []*v1alpha1.PeerEndpoint
	providers []located[*v1alpha1.LBProvider]
	mistakes  []error

	// seen has the kind, namespace and name of each object.
	seen sets.Set[string]
	// incomplete means that an object which may be a peer could not be used.
	incomplete bool
}

func (c *contents) complain(place string, err error) {
	c.mistakes = append(c.mistakes, fmt.Errorf("%s: %w", place, err))
}

func (c *contents) reject(place string, err error) {
	c.complain(place, err)
	c.incomplete = true
}

// readContents numbers the documents from 1, and does not count empty ones.
func readContents(data []byte) *contents {
	c := &contents{seen: sets.New[string]()}
	// Files that were joined into one may each have had a byte order mark.
	data = bytes.ReplaceAll(data, []byte("\n\ufeff"), []byte("\n"))
	// Unlike a split at "---", the parser knows every encoding and line ending, and counts lines from the top of the file.
	stream := yamlstream.NewDecoder(bytes.NewReader(data))
	stream.SetStrict(true)
	for number := 1; ; number++ {
		place := fmt.Sprintf("document %d", number)
		var document yamlDocument
		err := stream.Decode(&document)
		if repeated, ok := errors.AsType[*yamlstream.TypeError](err); ok {
			c.reject(place, errors.New(strings.Join(repeated.Errors, "; ")))
			continue
		}
		switch {
		case errors.Is(err, io.EOF):
			return c
		case err != nil:
			// The parser cannot go on after a syntax error.
			c.reject(place, err)
			return c
		case document.json == nil:
			number--
		default:
			c.add(place, document.json, true)
		}
	}
}

// yamlDocument is one document as JSON, or nil if it is empty.
type yamlDocument struct{ json []byte }

func (d *yamlDocument) UnmarshalYAML(decode func(any) error) error {
	var value any
	if err := decode(&value); err != nil || value == nil {
		return err
	}
	text, err := yamlstream.Marshal(value)
	if err == nil {
		d.json, err = yaml.YAMLToJSON(text)
	}
	return err
}

// add takes one object or list. It passes over the kinds that make no balancer, such as a Namespace.
func (c *contents) add(place string, document []byte, mayBeList bool) {
	var header struct {
		metav1.TypeMeta `json:",inline"`
		Items           []json.RawMessage `json:"items"`
	}
	if strictjson.UnmarshalCaseSensitivePreserveInts(document, &header) != nil || header.Kind == "" || header.APIVersion == "" {
		c.reject(place, errors.New("it must be an object with an apiVersion and a kind"))
		return
	}
	ourVersion := v1alpha1.SchemeGroupVersion
	ourKind := scheme.Recognizes(ourVersion.WithKind(header.Kind))
	used := sets.New("LBBinding", "PeerEndpoint", "LBProvider").Has(strings.TrimSuffix(header.Kind, "List"))
	switch ourGroup := strings.HasPrefix(header.APIVersion, v1alpha1.GroupName); {
	case (used || ourGroup) && header.APIVersion != ourVersion.String():
		c.reject(place, field.NotSupported(field.NewPath("apiVersion"), header.APIVersion, []string{ourVersion.String()}))
	case header.Kind == "List" || used && strings.HasSuffix(header.Kind, "List"):
		if !mayBeList {
			c.reject(place, errors.New("a list may not contain a list"))
			return
		}
		for i, item := range header.Items {
			c.add(fmt.Sprintf("%s, items[%d]", place, i), item, false)
		}
	case ourGroup && !ourKind:
		c.reject(place, field.NotSupported(field.NewPath("kind"), header.Kind, []string{"LBBinding", "PeerEndpoint", "LBProvider"}))
	case header.Kind == "LBBinding":
		c.addBinding(place, document)
	case header.Kind == "PeerEndpoint":
		c.addPeer(place, document)
	case header.Kind == "LBProvider":
		c.addProvider(place, document)
	}
}

func (c *contents) addBinding(place string, document []byte) {
	binding, internal := &v1alpha1.LBBinding{}, &peering.LBBinding{}
	place, valid := c.decode(place, document, binding, internal, func() field.ErrorList {
		// The server would fill in its default provider.
		internal.Spec.Provider = cmp.Or(internal.Spec.Provider, "default")
		errs, spec := validation.ValidateLBBinding(internal), field.NewPath("spec")
		if len(internal.Spec.Addresses) == 0 {
			errs = append(errs, field.Required(spec.Child("addresses"), "with no server, nothing can choose an address"))
		}
		if internal.Spec.NodeSelector != nil {
			errs = append(errs, field.Forbidden(spec.Child("nodeSelector"), "with no server, there are no Nodes; use peerSelector"))
		}
		return errs
	})
	if valid {
		c.bindings = append(c.bindings, located[*v1alpha1.LBBinding]{binding, place})
	}
}

func (c *contents) addPeer(place string, document []byte) {
	peer, internal := &v1alpha1.PeerEndpoint{}, &peering.PeerEndpoint{}
	_, valid := c.decode(place, document, peer, internal, func() field.ErrorList {
		// The file is the operator's own, so no allow list applies.
		return validation.ValidatePeerEndpoint(internal, validation.PeerEndpointOptions{AllowedCIDRs: cidr.Any()})
	})
	if c.incomplete = c.incomplete || !valid; valid {
		c.peers = append(c.peers, peer)
	}
}

func (c *contents) addProvider(place string, document []byte) {
	lbProvider, internal := &v1alpha1.LBProvider{}, &peering.LBProvider{}
	place, valid := c.decode(place, document, lbProvider, internal, func() field.ErrorList { return validation.ValidateLBProvider(internal) })
	if valid {
		c.providers = append(c.providers, located[*v1alpha1.LBProvider]{lbProvider, place})
	}
}

type apiObject interface {
	runtime.Object
	metav1.Object
}

// decode does what the server does with a new object. It fills in external and internal before it
// calls validate, and returns the place with the object's kind and name added.
func (c *contents) decode(place string, document []byte, external apiObject, internal runtime.Object, validate func() field.ErrorList) (_ string, valid bool) {
	errs, err := strictjson.UnmarshalStrict(document, external)
	kind := external.GetObjectKind().GroupVersionKind().Kind
	place = fmt.Sprintf("%s (%s %.64q)", place, kind, external.GetName())
	if kind == "LBProvider" {
		external.SetNamespace("")
	} else if external.GetNamespace() == "" {
		external.SetNamespace(metav1.NamespaceDefault)
	}
	if err == nil {
		scheme.Default(external)
		err = scheme.Convert(external, internal, nil)
	}
	if err != nil {
		c.complain(place, err)
		return place, false
	}
	for _, invalid := range validate() {
		errs = append(errs, invalid)
	}
	key := kind + "/" + external.GetNamespace() + "/" + external.GetName()
	if c.seen.Has(key) {
		errs = append(errs, field.Duplicate(field.NewPath("metadata", "name"), external.GetName()))
	}
	c.seen.Insert(key)
	for _, err := range errs {
		c.complain(place, err)
	}
	return place, len(errs) == 0
}
