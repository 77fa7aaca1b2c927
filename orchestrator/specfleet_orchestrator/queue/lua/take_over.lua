-- Claims entries that were handed over, whose lease has run out, or that are the caller's own
-- and unknown to it. Returns each one's id and deaths. XAUTOCLAIM would not say whose it was.
local lane, group, owner, nobody = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
local lease_ms, stray_ms, quarantine_at, count = unpack(ARGV, 4, 7)
local held, taken = {}, {}
for i = 8, #ARGV do held[ARGV[i]] = true end

local summary = redis.pcall('XPENDING', lane, group)
if summary.err then return taken end
for _, row in ipairs(redis.call('XPENDING', lane, group, 'IDLE', stray_ms, '-', '+', summary[1])) do
  local entry, holder, idle_ms, deaths = row[1], row[2], row[3], math.max(0, row[4] - 1)
  local is_free = holder == nobody or (holder == owner and not held[entry])
  local has_died = not is_free and holder ~= owner and idle_ms >= tonumber(lease_ms)
  if is_free or has_died then
    if has_died and deaths < tonumber(quarantine_at) then deaths = deaths + 1 end
    redis.call('XCLAIM', lane, group, owner, 0, entry, 'RETRYCOUNT', deaths + 1, 'JUSTID')
    taken[#taken + 1] = {entry, deaths}
    if #taken == tonumber(count) then break end
  end
end

-- Deleting a consumer deletes its pending entries, so only one with none goes.
for _, flat in ipairs(redis.call('XINFO', 'CONSUMERS', lane, group)) do
  local consumer = {}
  for i = 1, #flat, 2 do consumer[flat[i]] = flat[i + 1] end
  if consumer.pending == 0 and consumer.name ~= owner and consumer.idle >= tonumber(lease_ms) then
    redis.call('XGROUP', 'DELCONSUMER', lane, group, consumer.name)
  end
end
return taken
