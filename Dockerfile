FROM python:3.13-bookworm AS build
COPY . /src
RUN python -m venv /opt/chairlift && /opt/chairlift/bin/pip install --no-cache-dir "/src[images]"

FROM python:3.13-slim-bookworm
COPY --from=build /opt/chairlift /opt/chairlift
RUN useradd --create-home chairlift && install -d -o chairlift /models
USER chairlift
ENV PATH=/opt/chairlift/bin:$PATH HF_HOME=/models
EXPOSE 8000
ENTRYPOINT ["chairlift"]
# It refuses to start without CHAIRLIFT_API_KEY, CHAIRLIFT_NAMED_KEY or CHAIRLIFT_NO_AUTH=1.
CMD ["serve", "--host", "0.0.0.0"]
