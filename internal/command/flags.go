package command

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

// parseAll parses args, and goes on after a mistake so that one run shows them all.
func parseAll(flags *pflag.FlagSet, args []string) []error {
	var errs []error
	args = slices.Clone(args)
	// pflag stops at an unknown flag. So find each with a dry run, report it and remove it from args.
	for {
		err := flags.ParseAll(args, func(*pflag.Flag, string) error { return nil })
		unknown, ok := errors.AsType[*pflag.NotExistError](err)
		if !ok {
			break
		}
		errs = append(errs, err)
		i := slices.IndexFunc(args, func(arg string) bool {
			if group := unknown.GetSpecifiedShortnames(); group != "" {
				return strings.HasPrefix(arg, "-") && !strings.HasPrefix(arg, "--") && strings.HasSuffix(arg, group)
			}
			name, _, _ := strings.Cut(arg, "=")
			return name == "--"+unknown.GetSpecifiedName()
		})
		if i < 0 {
			return errs
		}
		end := i + 1
		if end < len(args) && !strings.Contains(args[i], "=") && !strings.HasPrefix(args[end], "-") {
			end++ // That is most likely its value.
		}
		args = slices.Delete(args, i, end)
	}
	err := flags.ParseAll(args, func(flag *pflag.Flag, value string) error {
		before := flag.Value.String()
		if err := flags.Set(flag.Name, value); err != nil {
			errs = append(errs, err)
			// Some values are zeroed by a failed Set, which validation would report a second time.
			if flag.Value.String() != before {
				_ = flag.Value.Set(before)
			}
		}
		return nil
	})
	if err != nil {
		return append(errs, err)
	}
	for _, arg := range flags.Args() {
		errs = append(errs, fmt.Errorf("unknown command or stray argument %q; see --help", arg))
	}
	return errs
}
