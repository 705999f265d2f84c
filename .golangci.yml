version: "2"
run:
  build-tags: [e2e, benchmark, plugin]
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - errorlint
    - misspell
    - nolintlint
    - revive
    - unconvert
    - usestdlibvars
  settings:
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/peer-apiserver/peer-apiserver]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
