package patchfile

import (
	"os"

	"golang.org/x/sys/unix"
)

// exchange has two files trade names in one step.
func exchange(a, b string) error {
	return unix.Renameat2(unix.AT_FDCWD, a, unix.AT_FDCWD, b, unix.RENAME_EXCHANGE)
}

// reserve succeeds if a file has no other name and is open nowhere else. Whoever opens it then waits until it is closed.
func reserve(file *os.File) bool {
	var stat unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &stat); err != nil || stat.Nlink != 1 {
		return false
	}
	// Linux grants a write lease only on a file that nobody else has open. It tells of a waiter by SIGIO, which Go ignores.
	_, err := unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_WRLCK)
	return err == nil
}

// syncData does not wait for the file's times, which would take a commit of the file system's journal.
func syncData(file *os.File) error {
	return os.NewSyscallError("fdatasync", unix.Fdatasync(int(file.Fd())))
}
