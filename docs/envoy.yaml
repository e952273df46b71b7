# Envoy on port 8080, in front of `warmfleet serve --picker-port 9002`. The tests run this file.
static_resources:
  listeners:
    - address:
        socket_address: {address: 127.0.0.1, port_value: 8080}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: warmfleet
                # A non-streaming response sends no bytes until it is complete.
                stream_idle_timeout: 3600s
                route_config:
                  virtual_hosts:
                    - name: engines
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route: {cluster: engines, timeout: 0s}
                http_filters:
                  - name: envoy.filters.http.ext_proc
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: {cluster_name: picker}
                      # With true, an outage would forward requests unchecked and unsalted.
                      failure_mode_allow: false
                      allow_content_length_header: true
                      processing_mode:
                        request_header_mode: SEND
                        request_body_mode: FULL_DUPLEX_STREAMED
                        request_trailer_mode: SEND
                        response_header_mode: SEND
                        response_body_mode: FULL_DUPLEX_STREAMED
                        response_trailer_mode: SEND
                      metadata_options:
                        forwarding_namespaces: {untyped: [envoy.lb.subset_hint]}
                        receiving_namespaces: {untyped: [envoy.lb]}
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: picker
      load_assignment:
        cluster_name: picker
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 9002}
      circuit_breakers: &many_streams
        thresholds:
          - {max_connections: 20000, max_pending_requests: 20000, max_requests: 20000}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
    - name: engines
      type: ORIGINAL_DST
      lb_policy: CLUSTER_PROVIDED
      # By metadata, which only the picker can set, and not by a header, which a client can send.
      original_dst_lb_config:
        metadata_key: {key: envoy.lb, path: [{key: x-gateway-destination-endpoint}]}
      circuit_breakers: *many_streams
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http_protocol_options: {}}
          # vLLM closes an idle connection after 5 s, and a request that crosses the close is lost.
          common_http_protocol_options: {idle_timeout: 3s}
