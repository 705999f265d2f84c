package validation

import (
	"fmt"
	"net/netip"
	"slices"

	"go4.org/netipx"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/peer-apiserver/peer-apiserver/internal/bounds"
	"github.com/peer-apiserver/peer-apiserver/internal/cidr"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// notForPools are the networks in which no address can be a balancer's.
var notForPools = []struct {
	kind    string
	network netip.Prefix
}{
	{"unspecified", netip.MustParsePrefix("0.0.0.0/8")},
	{"loopback", netip.MustParsePrefix("127.0.0.0/8")},
	{"link-local", netip.MustParsePrefix("169.254.0.0/16")},
	{"multicast", netip.MustParsePrefix("224.0.0.0/4")},
	{"broadcast", netip.MustParsePrefix("255.255.255.255/32")},
	{"unspecified", netip.MustParsePrefix("::/128")},
	{"loopback", netip.MustParsePrefix("::1/128")},
	{"IPv4-mapped", netip.MustParsePrefix("::ffff:0:0/96")},
	{"link-local", netip.MustParsePrefix("fe80::/10")},
	{"multicast", netip.MustParsePrefix("ff00::/8")},
}

func poolEntry(value string, path *field.Path) field.ErrorList {
	if len(value) > 2*maxAddressLength {
		return field.ErrorList{field.TooLong(path, "", 2*maxAddressLength)}
	}
	addresses, err := cidr.ParseRange(value)
	if err != nil {
		return field.ErrorList{field.Invalid(path, value, err.Error())}
	}
	for _, barred := range notForPools {
		if addresses.Overlaps(netipx.RangeOfPrefix(barred.network)) {
			return field.ErrorList{field.Invalid(path, value, fmt.Sprintf("must not include %s addresses (%s)", barred.kind, barred.network))}
		}
	}
	return nil
}

func poolStatus(pool *peering.PoolStatus, path *field.Path) field.ErrorList {
	if pool == nil {
		return nil
	}
	seen := sets.New[string]()
	return slices.Concat(
		apivalidation.ValidateNonnegativeField(pool.Total, path.Child("total")),
		apivalidation.ValidateNonnegativeField(pool.Free, path.Child("free")),
		each(pool.Addresses, bounds.PoolAddresses, path.Child("addresses"), func(address peering.PoolAddress, path *field.Path) field.ErrorList {
			errs := slices.Concat(
				anyIP(address.IP, path.Child("ip")),
				newTextRule(bounds.Reason, metavalidation.IsValidConditionReason)(address.Reason, path.Child("reason")),
				utf8Text(address.Message, bounds.Message, path.Child("message")),
			)
			for i, holder := range address.Holders {
				errs = append(errs, required(printable(maxNameLength), holder, path.Child("holders").Index(i))...)
			}
			if seen.Has(address.IP) {
				errs = append(errs, field.Duplicate(path.Child("ip"), address.IP))
			}
			seen.Insert(address.IP)
			return errs
		}),
	)
}

func anyIP(value string, path *field.Path) field.ErrorList {
	if _, err := parseIP(value, path); err != nil {
		return field.ErrorList{err}
	}
	return nil
}
