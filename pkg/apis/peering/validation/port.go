package validation

import (
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

func portNumber(port int32, path *field.Path) field.ErrorList {
	return between(port, 1, 65535, path)
}

// isQuotedNumber reports whether port is a number written as a string. It cannot
// be a name, since a port's name has a letter.
func isQuotedNumber(port *intstr.IntOrString) bool {
	return port != nil && port.Type == intstr.String && port.StrVal != "" && strings.Trim(port.StrVal, "0123456789") == ""
}

// portReference checks an optional port name or number.
func portReference(port *intstr.IntOrString, path *field.Path) field.ErrorList {
	switch {
	case port == nil:
		return nil
	case port.Type == intstr.Int:
		return portNumber(port.IntVal, path)
	case port.Type != intstr.String || port.StrVal == "":
		return field.ErrorList{field.Required(path, "give a port's name or number, or leave the field out")}
	case isQuotedNumber(port):
		return newTextRule(5, isPortNumber)(port.StrVal, path)
	default:
		return portName(port.StrVal, path)
	}
}

func isPortNumber(digits string) []string {
	if _, err := strconv.ParseUint(digits, 10, 16); err != nil || digits[0] == '0' {
		return []string{"must be between 1 and 65535, with no leading zeros"}
	}
	return nil
}

// distinctNames returns the rule for the names in a list of count ports.
func distinctNames(count int, rule textRule) textRule {
	seen := sets.New[string]()
	return func(name string, path *field.Path) field.ErrorList {
		if name == "" && count > 1 {
			return field.ErrorList{field.Required(path, "each port needs a name when there are several")}
		}
		if errs := rule(name, path); len(errs) > 0 {
			return errs
		}
		if seen.Has(name) {
			return field.ErrorList{field.Duplicate(path, name)}
		}
		seen.Insert(name)
		return nil
	}
}
