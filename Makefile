# One set of build flags for every target, so that they share the build cache.
export CGO_ENABLED := 0
export GOFLAGS := $(shell go env GOFLAGS) -trimpath

# TAGS=providerless leaves AWS out of the server, which builds much sooner.
TAGS ?=
RUN ?= .
ROWS ?= .
ROUNDS ?= 3
# `make run` passes ARGS to the server, and `make bench` to the benchmark.
ARGS ?=

.DEFAULT_GOAL := help

.PHONY: help
help: ## List the targets.
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "  %-10s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

.PHONY: build
build: ## Build every binary into bin/.
	go build -tags '$(TAGS)' -o bin/ ./cmd/...

.PHONY: run
run: TAGS = providerless
run: build ## Start a standalone server, with its data in .data/.
	bin/peer-apiserver --standalone --data-dir .data $(ARGS)

.PHONY: demo
demo: TAGS = providerless
demo: build ## Take a self-checking tour: three servers, a balancer, one server lost.
	go run ./hack/demo

.PHONY: test
test: ## Run the unit and integration tests with the race detector.
	CGO_ENABLED=1 go test -race -tags providerless ./...

.PHONY: e2e
e2e: build ## Test against real programs. RUN=pattern picks tests.
	go test -tags e2e -v -count 1 -p 1 -timeout 25m -run '$(RUN)' ./test/e2e/...

.PHONY: bench
bench: TAGS = providerless
bench: build ## Measure against upstream and HAProxy. ROWS=pattern picks rows, ROUNDS=n repeats.
	go test -C test/benchmark -tags e2e,benchmark -timeout 0 -rows '$(ROWS)' -rounds $(ROUNDS) $(ARGS)

.PHONY: generate
generate: ## Regenerate the code that follows from the API types.
	hack/update-codegen.sh

.PHONY: lint
lint: ## Run golangci-lint over all code, tests included.
	"$$(hack/tool.sh golangci-lint)" run

.PHONY: verify
verify: lint ## Check lint, generated files and go.mod.
	hack/verify-codegen.sh
	go mod tidy -diff

.PHONY: clean
clean: ## Remove what was built.
	rm -rf bin dist
