package systemd

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/spf13/pflag"
)

const enableFlag = "enable-service"

// AddFlag adds --enable-service.
func AddFlag(flags *pflag.FlagSet, enable *bool) {
	flags.BoolVar(enable, enableFlag, false, "Run under the package's systemd unit: join if there is a token, save the other flags, start the unit now and at every boot, and exit. Needs root.")
}

// FlagsToSave returns the flags of a valid command line as --name=value, without --enable-service and those in omit.
func FlagsToSave(flags *pflag.FlagSet, args []string, omit ...string) (saved []string, err error) {
	err = flags.ParseAll(args, func(flag *pflag.Flag, value string) error {
		switch {
		case flag.Name == enableFlag || slices.Contains(omit, flag.Name):
		case !utf8.ValidString(value) || strings.ContainsFunc(value, unicode.IsControl):
			return fmt.Errorf("--%s cannot be saved for the service: it must be one line of UTF-8 text", flag.Name)
		case flag.NoOptDefVal != "" && value == flag.NoOptDefVal:
			saved = append(saved, "--"+flag.Name)
		default:
			saved = append(saved, "--"+flag.Name+"="+value)
		}
		return nil
	})
	return saved, err
}

// systemd unquotes twice: the variable when it reads the environment file, and each word when ExecStart expands the variable.
var (
	escapeWord     = strings.NewReplacer(`\`, `\\`, `'`, `\'`)
	escapeVariable = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "`", "\\`", `$`, `\$`)
)

// withFlags returns an environment file in which variable holds the flags. The file's other lines stay as they are.
func withFlags(file, variable string, flags []string) string {
	words := slices.Clone(flags)
	for i, word := range words {
		if strings.ContainsAny(word, ` "'\`) {
			words[i] = "'" + escapeWord.Replace(word) + "'"
		}
	}
	// A value goes on past the end of a line inside its opening quotes, or after a backslash.
	assignment := regexp.MustCompile(`(?ms)^[ \t]*` + variable + `[ \t]*=[ \t]*(?:"(?:\\.|[^"\\])*"|'[^']*')?(?:\\\r?.|[^\n\\])*\n?`)
	file = assignment.ReplaceAllString(strings.TrimPrefix(file, "\ufeff"), "")
	if file != "" && !strings.HasSuffix(file, "\n") {
		file += "\n"
	}
	return file + variable + `="` + escapeVariable.Replace(strings.Join(words, " ")) + "\"\n"
}
