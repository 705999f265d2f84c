package leasestream

import (
	"encoding/json"
	"testing"
)

func TestAnswerNeedsEitherALeaseOrAnError(t *testing.T) {
	for message, valid := range map[string]bool{
		`{"lease": {}, "fromALaterRelease": 1}`: true,
		`{"error": {"code": 429}}`:              true,
		`{"lease": {}, "error": {}}`:            false,
		`{"onlyReplica": true}`:                 false,
		`{"lease": {}} {}`:                      false,
		`null`:                                  false,
		``:                                      false,
	} {
		if _, err := DecodeAnswer([]byte(message)); (err == nil) != valid {
			t.Errorf("%s: got the error %v", message, err)
		}
	}
}

func FuzzDecodeHeartbeat(f *testing.F) {
	f.Add([]byte(`{"holder": "a", "state": "NotReady", "takeOver": true, "sequence": 2, "message": "\u00e9\ud800"}`))
	f.Add([]byte(`{"holder": "a", "sequence": 1e99}`))
	f.Add([]byte(`null`))
	f.Fuzz(func(t *testing.T, message []byte) {
		beat, err := DecodeHeartbeat(message)
		if err != nil {
			return
		}
		encoded, err := json.Marshal(beat)
		if err != nil {
			t.Fatal(err)
		}
		if again, err := DecodeHeartbeat(encoded); err != nil || again != beat || beat.State == "" {
			t.Errorf("%+v came back as %+v, %v", beat, again, err)
		}
	})
}

func FuzzDecodeAnswer(f *testing.F) {
	f.Add([]byte(`{"lease": {"metadata": {"uid": "u"}, "spec": {"holder": "a"}, "status": {"durationSeconds": 2}}, "onlyReplica": true}`))
	f.Add([]byte(`{"error": {"code": 409, "details": {"causes": [{"reason": "LeaseHeld"}]}}}`))
	f.Add([]byte(`{"lease": null, "error": null}`))
	f.Fuzz(func(t *testing.T, message []byte) {
		answer, err := DecodeAnswer(message)
		if err != nil {
			return
		}
		if (answer.Lease == nil) == (answer.Error == nil) {
			t.Fatalf("accepted %+v", answer)
		}
		encoded, err := json.Marshal(answer)
		if err != nil {
			t.Fatal(err)
		}
		var again Answer
		if err := json.Unmarshal(encoded, &again); err == nil && (again.OnlyReplica != answer.OnlyReplica ||
			answer.Lease != nil && (again.Lease.Spec != answer.Lease.Spec || again.Lease.Status != answer.Lease.Status)) {
			t.Errorf("%s came back as %s", message, encoded)
		}
	})
}
