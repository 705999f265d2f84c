# "make image" builds the same image with no daemon.
FROM --platform=$BUILDPLATFORM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETARCH
ARG VERSION=v0.0.0-devel
RUN CGO_ENABLED=0 GOARCH=$TARGETARCH go build -trimpath -o /out/ \
      -ldflags "-s -w -X github.com/peer-apiserver/peer-apiserver/internal/version.stamp=$VERSION" ./cmd/peer-apiserver \
 && mkdir /out/data

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/peer-apiserver /usr/bin/
COPY --from=build --chown=65532:65532 /out/data /var/lib/peer-apiserver
ENV PATH=/usr/bin
USER 65532:65532
ENTRYPOINT ["/usr/bin/peer-apiserver"]
