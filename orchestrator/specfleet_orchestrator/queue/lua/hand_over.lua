-- Frees all the caller's entries but those named, for any orchestrator to take at once.
local lane, group, owner, nobody, idle_ms = KEYS[1], unpack(ARGV, 1, 4)
local kept = {}
for i = 5, #ARGV do kept[ARGV[i]] = true end

local summary = redis.pcall('XPENDING', lane, group)
if summary.err then return end
for _, row in ipairs(redis.call('XPENDING', lane, group, '-', '+', summary[1], owner)) do
  if not kept[row[1]] then
    redis.call('XCLAIM', lane, group, nobody, 0, row[1], 'IDLE', idle_ms, 'JUSTID')
  end
end
if #ARGV == 4 then redis.call('XGROUP', 'DELCONSUMER', lane, group, owner) end
