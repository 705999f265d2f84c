package command

import (
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/peer-apiserver/peer-apiserver/internal/backup"
	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
)

func addDataDir(flags *pflag.FlagSet, dataDir *string) {
	flags.StringVar(dataDir, "data-dir", datadir.Default, "The server's data directory.")
}

func newBackup() *cobra.Command {
	var dataDir string
	command := &cobra.Command{
		Use:   "backup FILE",
		Short: "Save the embedded etcd and the certificate authorities",
		Long: `Save the embedded etcd and the certificate authorities to FILE, or with - to standard output.
The server may be running or not. The file contains private keys: guard it like the data directory.`,
		Args: cobra.ExactArgs(1),
		RunE: func(command *cobra.Command, args []string) error {
			if err := checkDirectory("--data-dir", dataDir); err != nil {
				return err
			}
			if access, err := datadir.ReadAccess(dataDir); err == nil && access.ExternalEtcd {
				return fmt.Errorf("the server in %s last ran on an external etcd, which is backed up with its own tools", dataDir)
			}
			return writeOutput(args[0], command.OutOrStdout(), func(out io.Writer) error { return backup.Write(command.Context(), dataDir, out) })
		},
	}
	addDataDir(command.Flags(), &dataDir)
	return command
}

func newRestore() *cobra.Command {
	var dataDir string
	command := &cobra.Command{
		Use:   "restore FILE",
		Short: "Fill a data directory from a backup",
		Long: `Fill a data directory from FILE, or with - from standard input. The server must be stopped.
What was in the directory is moved into a folder inside it, and not deleted.
The result is one replica. Stop any others first, and let them join again.`,
		Args: cobra.ExactArgs(1),
		RunE: func(command *cobra.Command, args []string) error {
			if err := checkDirectory("--data-dir", dataDir); err != nil {
				return err
			}
			archive := command.InOrStdin()
			if args[0] != "-" {
				file, err := os.Open(args[0])
				if err != nil {
					return err
				}
				defer file.Close()
				archive = file
			}
			aside, err := backup.Restore(command.Context(), archive, dataDir)
			if err != nil {
				return err
			}
			command.Printf("Restored %s.\n", dataDir)
			if aside != "" {
				command.Printf("Its former contents are in %s.\n", aside)
			}
			return nil
		},
	}
	addDataDir(command.Flags(), &dataDir)
	return command
}

func newRecover() *cobra.Command {
	var dataDir string
	command := &cobra.Command{
		Use:   "recover",
		Short: "Make a surviving replica a cluster of one, after the quorum is lost for good",
		Long: `Make the replica in a data directory a cluster of one, with its data. It is for when most replicas are
lost for good. All replicas must be stopped. Writes that had not reached this one are lost.

Make sure that the others are not just cut off from this machine. If they still run, they stop
once they can reach it again, and what they have written since is no longer served.`,
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			if err := checkDirectory("--data-dir", dataDir); err != nil {
				return err
			}
			aside, err := backup.Recover(command.Context(), dataDir)
			if err == nil {
				command.Printf("%s is now a cluster of one. Its former contents are in %s.\nStart the server, and add replicas with: kubectl peering invite replica\n", dataDir, aside)
			}
			return err
		},
	}
	addDataDir(command.Flags(), &dataDir)
	return command
}
