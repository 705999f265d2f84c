// Package validation enforces the rules that the peering API documents for its fields.
//
// It never rewrites a value. Every IP and CIDR that it accepts parses with
// net/netip, but may be IPv4-mapped or have host bits set.
package validation

import (
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"k8s.io/apimachinery/pkg/api/validate/content"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

const (
	maxLabelLength = validation.DNS1123LabelMaxLength
	maxNameLength  = validation.DNS1123SubdomainMaxLength
	maxConditions  = 16
	secondsPerDay  = 24 * 60 * 60
)

// textRule checks a string that may be empty.
type textRule func(value string, path *field.Path) field.ErrorList

// newTextRule makes a rule from a maximum length and a check that returns problems, such as
// validation.IsDNS1123Label. The length is checked first, so that an oversized value is neither
// passed to check nor echoed in the error.
func newTextRule(limit int, check func(string) []string) textRule {
	return func(value string, path *field.Path) field.ErrorList {
		if value == "" {
			return nil
		}
		if utf8.RuneCountInString(value) > limit {
			return field.ErrorList{field.Invalid(path, field.OmitValueType{}, fmt.Sprintf("must be at most %d characters", limit))}
		}
		var errs field.ErrorList
		for _, problem := range check(value) {
			errs = append(errs, field.Invalid(path, value, problem))
		}
		return errs
	}
}

var (
	dnsLabel     = newTextRule(maxLabelLength, validation.IsDNS1123Label)
	dnsSubdomain = newTextRule(maxNameLength, validation.IsDNS1123Subdomain)
	labelValue   = newTextRule(maxLabelLength, content.IsLabelValue)
	portName     = newTextRule(15, validation.IsValidPortName)
)

func anyText(limit int) textRule {
	return newTextRule(limit, func(string) []string { return nil })
}

func printable(limit int) textRule {
	return newTextRule(limit, isPrintable)
}

func isPrintable(value string) []string {
	if strings.ContainsFunc(value, func(r rune) bool { return r < ' ' || r > '~' }) {
		return []string{"must hold only printable ASCII characters"}
	}
	return nil
}

// utf8Text checks text whose limit is in bytes. Protobuf can carry invalid UTF-8, which would change
// on its way through JSON.
func utf8Text(value string, maxBytes int, path *field.Path) field.ErrorList {
	switch {
	case len(value) > maxBytes:
		return field.ErrorList{field.TooLong(path, "", maxBytes)}
	case !utf8.ValidString(value):
		return field.ErrorList{field.Invalid(path, field.OmitValueType{}, "must be valid UTF-8")}
	}
	return nil
}

func required(rule textRule, value string, path *field.Path) field.ErrorList {
	if value == "" {
		return field.ErrorList{field.Required(path, "")}
	}
	return rule(value, path)
}

func between(value, low, high int32, path *field.Path) field.ErrorList {
	if value < low || value > high {
		return field.ErrorList{field.Invalid(path, value, validation.InclusiveRangeError(int(low), int(high)))}
	}
	return nil
}

func optionalBetween(value *int32, low, high int32, path *field.Path) field.ErrorList {
	if value == nil {
		return nil
	}
	return between(*value, low, high, path)
}

func oneOf[T ~string](value T, path *field.Path, allowed ...T) field.ErrorList {
	if slices.Contains(allowed, value) {
		return nil
	}
	return field.ErrorList{field.NotSupported(path, fmt.Sprintf("%.64s", value), allowed)}
}

func optionalOneOf[T ~string](value T, path *field.Path, allowed ...T) field.ErrorList {
	if value == "" {
		return nil
	}
	return oneOf(value, path, allowed...)
}

// each checks the items of a list. If there are more than limit, it reports only that.
func each[T any](items []T, limit int, path *field.Path, check func(T, *field.Path) field.ErrorList) field.ErrorList {
	if len(items) > limit {
		return field.ErrorList{field.TooMany(path, len(items), limit)}
	}
	var errs field.ErrorList
	for i, item := range items {
		errs = append(errs, check(item, path.Index(i))...)
	}
	return errs
}

func protocol(value peering.Protocol, path *field.Path) field.ErrorList {
	return oneOf(value, path, peering.ProtocolTCP, peering.ProtocolUDP, peering.ProtocolSCTP)
}

func conditions(list []metav1.Condition, path *field.Path) field.ErrorList {
	if len(list) > maxConditions {
		return field.ErrorList{field.TooMany(path, len(list), maxConditions)}
	}
	return metavalidation.ValidateConditions(list, path)
}
