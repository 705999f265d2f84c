package agent

import "testing"

var greetings = map[string]bool{
	"\x0e\x00\x00\x00\x0a10.11.0-Maria":          true,
	"\x17\x00\x00\x00\xff\x10\x04Too many":       true,
	"\x00\x00\x0c\x04\x00\x00\x00\x00\x00":       false, // HTTP/2
	"\x01\x00\x00\x00\x0alonger than its length": false,
	"SSH-2.0-OpenSSH\r\n":                        false,
	"":                                           false,
}

func TestMySQLIsKnownByItsGreeting(t *testing.T) {
	for greeting, want := range greetings {
		if got := isMySQLGreeting([]byte(greeting)); got != want {
			t.Errorf("%q: got %t", greeting, got)
		}
	}
}

func FuzzMySQLGreetingIsKnownFromAShortRead(f *testing.F) {
	for greeting := range greetings {
		f.Add([]byte(greeting))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if isMySQLGreeting(data) && !isMySQLGreeting(data[:5]) {
			t.Errorf("%q is known, but not its start", data)
		}
	})
}
