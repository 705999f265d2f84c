package proxy

import (
	"math/rand/v2"
	"testing"
)

func randomServers(random *rand.Rand) (servers []*server, totalWeight int) {
	for range 1 + random.IntN(8) {
		s := &server{weight: 1 + random.IntN(256)}
		servers, totalWeight = append(servers, s), totalWeight+s.weight
	}
	return servers, totalWeight
}

func anyServer(*server) bool { return true }

func TestEachRoundGivesEveryServerItsWeight(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for name, choose := range map[string]func([]*server, func(*server) bool) *server{"round robin": roundRobin, "least connections": leastConnections} {
		for range 100 {
			servers, total := randomServers(random)
			turns := map[*server]int{}
			for range total {
				turns[choose(servers, anyServer)]++
			}
			for _, s := range servers {
				if turns[s] != s.weight {
					t.Fatalf("%s gave %d of %d short connections to a server of weight %d", name, turns[s], total, s.weight)
				}
			}
		}
	}
}

func TestLeastConnectionsFillsServersByWeight(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for range 100 {
		servers, total := randomServers(random)
		open := 0
		for _, s := range servers {
			s.connections = random.IntN(s.weight)
			open += s.connections
		}
		for range total - open {
			leastConnections(servers, anyServer).connections++
		}
		for _, s := range servers {
			if s.connections != s.weight {
				t.Fatalf("a server of weight %d has %d of %d connections", s.weight, s.connections, total)
			}
		}
	}
}
